"""The zoo on GPUs: in every precision, beside the CPU, on two ranks, and through a stop."""

import math
from itertools import product

import pytest
from gpus import SHARING_ONE_GPU, TWO_RANKS, assert_ran_on_a_gpu, left_to_long_run, on_gpus, over_gloo
from jobs import ACCELERATE, command, free_port, largest_gap, rows, summary, train, wandb_rows, weights
from toys import SMALL_ZOO, small
from variants import variant_flags

pytestmark = pytest.mark.gpu(1)

PRECISIONS = ["fp32", "bf16", "fp16"]
ONE_RANK = {"env": on_gpus(1)}
OVER_EACH_BACKEND = [
    left_to_long_run({"processes": 2, "env": SHARING_ONE_GPU, "hook": over_gloo()}, id="gloo"),
    pytest.param(TWO_RANKS, id="nccl"),
]


def each_precision(quick):
    return [left_to_long_run(*pair, unless=pair in quick) for pair in product(SMALL_ZOO, PRECISIONS)]


def assert_memory_readings(out):
    assert_ran_on_a_gpu(summary(out))
    last = rows(out)[-1]
    for rank in range(summary(out)["processes"]):
        assert 0 < last[f"memory/rank{rank}_mib"] <= last[f"memory/rank{rank}_peak_mib"]
        assert last[f"memory/rank{rank}_mib"] <= last[f"memory/rank{rank}_reserved_mib"]


@pytest.mark.long
def test_the_readmes_launch_trains(tmp_path):
    flags = ["--model", "uvae", "--max-steps", 10, "--wandb", "disabled", "--out", tmp_path, "--profile"]
    job = command(*ACCELERATE, "train.py", *flags, **ONE_RANK).wait()
    assert_memory_readings(tmp_path)
    assert "0% waiting for other ranks" in job.output


@pytest.mark.gpu(2)
def test_a_launch_on_two_gpus_logs_each_ones_memory_and_their_balance_to_wandb(tmp_path):
    launch = [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    flags = ["--model", "uvae", "--size", 32, "--max-steps", 4, "--log-every", 2, "--out", tmp_path]
    command(*launch, "train.py", *flags, env=on_gpus(2)).wait()
    assert (summary(tmp_path)["processes"], summary(tmp_path)["warnings"]) == (2, [])
    assert_memory_readings(tmp_path)
    (run,) = tmp_path.glob("wandb/offline-run-*")
    logged = wandb_rows(run, "step,memory/*")
    assert [row["step"] for row in logged] == [2, 4]
    for row in logged:
        memory = [row["memory/rank0_mib"], row["memory/rank1_mib"]]
        assert row["memory/imbalance"] == pytest.approx(max(memory) / min(memory))
        assert row["memory/imbalance"] < 1.5


@pytest.mark.parametrize(
    ("model", "precision"),
    each_precision(quick=[("uvae", "fp16"), ("hebbian", "bf16"), ("snn", "fp32"), ("barlow", "bf16")]),
)
def test_trains_and_resumes(model, precision, tmp_path):
    job = train(tmp_path, *small(model), "--precision", precision, "--clip", 1, "--max-steps", 11, **ONE_RANK)
    paused = weights(tmp_path)
    train(tmp_path, "--resume", **ONE_RANK)
    assert summary(tmp_path)["status"] == "done"
    assert_memory_readings(tmp_path)
    assert largest_gap(paused, weights(tmp_path)) > 0
    assert math.isfinite(summary(tmp_path)["val"]["loss"])
    assert "failed its check" not in job.output  # The Triton kernels have run.


@pytest.mark.parametrize("ranks", OVER_EACH_BACKEND)
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_one_rank_and_then_two_end_where_the_cpu_does(model, ranks, tmp_path):
    flags = [*small(model), "--precision", "fp64"]
    train(tmp_path / "cpu", *flags, "--max-steps", 20)
    train(tmp_path / "gpu", *flags, "--max-steps", 7, "--workers", 2, **ONE_RANK)
    job = train(tmp_path / "gpu", "--resume", "--max-steps", 20, **ranks)
    assert_memory_readings(tmp_path / "gpu")
    assert largest_gap(weights(tmp_path / "cpu"), weights(tmp_path / "gpu")) < 1e-9
    assert "not its own" not in job.output


@pytest.mark.parametrize("ranks", OVER_EACH_BACKEND)
@pytest.mark.parametrize(("model", "precision"), each_precision(quick=[("hebbian", "fp32")]))
def test_shards_give_one_hash_on_one_rank_and_on_two(model, precision, ranks, tmp_path):
    flags = [*small(model), "--precision", precision, "--shards", 4, "--batch-size", 8]
    train(tmp_path / "whole", *flags, **ONE_RANK)
    train(tmp_path / "two", *flags, **ranks)
    assert_ran_on_a_gpu(summary(tmp_path / "two"))
    assert summary(tmp_path / "two")["weights_sha256"] == summary(tmp_path / "whole")["weights_sha256"]


@pytest.mark.gpu(2)
@pytest.mark.parametrize("variant", ["volumes", "mixture", "twin", left_to_long_run("nir")])
def test_a_variant_ends_on_two_ranks_where_the_cpu_does(variant, tmp_path_factory, tmp_path):
    flags = [*variant_flags(tmp_path_factory)(variant), "--precision", "fp64"]
    train(tmp_path / "cpu", *flags)
    train(tmp_path / "gpu", *flags, **TWO_RANKS)
    assert_memory_readings(tmp_path / "gpu")
    assert largest_gap(weights(tmp_path / "cpu"), weights(tmp_path / "gpu")) < 1e-9
    assert summary(tmp_path / "gpu")["test"] == pytest.approx(summary(tmp_path / "cpu")["test"], abs=1e-9)


@pytest.mark.parametrize(
    ("variant", "precision"), [("volumes", "fp16"), ("mixture", "bf16"), left_to_long_run("volumes", "bf16")]
)
def test_a_variant_trains_in_half_precision(variant, precision, tmp_path_factory, tmp_path):
    train(tmp_path, *variant_flags(tmp_path_factory)(variant), "--precision", precision, **ONE_RANK)
    assert_memory_readings(tmp_path)
    assert math.isfinite(summary(tmp_path)["val"]["loss"])
