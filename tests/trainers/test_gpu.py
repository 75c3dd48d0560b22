"""What only a GPU can show."""

from dataclasses import replace

import pytest
import torch
from jobs import largest_gap, rows, start_training, summary, train, weights
from toys import SMALL_ZOO, TOY, small, toy, toy_loss

ON_GPU = {"env": {}}


@pytest.mark.parametrize("gpus", [pytest.param(count, marks=pytest.mark.gpu(count)) for count in (1, 2, 3)])
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_gpus_match_the_cpu(model, gpus, tmp_path):
    flags = [*small(model), "--precision", "fp64", "--max-steps", 20]
    train(tmp_path / "cpu", *flags)
    job = train(tmp_path / "gpu", *flags, "--workers", 2, processes=gpus, **ON_GPU)
    assert summary(tmp_path / "gpu")["device"] != "cpu"
    assert largest_gap(weights(tmp_path / "cpu"), weights(tmp_path / "gpu")) < 1e-9
    last = rows(tmp_path / "gpu")[-1]
    for rank in range(gpus):
        assert 0 < last[f"memory/rank{rank}_mib"] <= last[f"memory/rank{rank}_peak_mib"]
        assert last[f"memory/rank{rank}_mib"] <= last[f"memory/rank{rank}_reserved_mib"]
    assert "not its own" not in job.output


@pytest.mark.gpu(1)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_mixed_precision_trains_and_resumes(model, precision, tmp_path):
    train(tmp_path, *small(model), "--precision", precision, "--clip", 1, "--max-steps", 11, **ON_GPU)
    paused = weights(tmp_path)
    train(tmp_path, "--resume", **ON_GPU)
    assert summary(tmp_path)["status"] == "done"
    assert largest_gap(paused, weights(tmp_path)) > 0


def touching_gpu_0(recipe):
    def loss(model, batch):
        torch.ones(1, device="cuda:0")
        return toy_loss(model, batch)

    return replace(recipe, loss=loss)


@pytest.mark.gpu(2)
def test_a_context_on_another_ranks_gpu_is_noticed(tmp_path):
    job = train(tmp_path, *TOY, processes=2, hook=toy(touching_gpu_0), **ON_GPU)
    assert job.output.count("Rank 1 has started CUDA on GPU 0") == 1


@pytest.mark.parametrize("gpus", [pytest.param(count, marks=pytest.mark.gpu(count)) for count in (1, 2, 3)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_shards_give_the_same_bits_on_gpus(model, precision, gpus, tmp_path):
    flags = [*small(model), "--precision", precision, "--shards", 4, "--batch-size", 8]
    train(tmp_path / "whole", *flags, **ON_GPU)
    train(tmp_path / "moved", *flags, "--max-steps", 5, processes=gpus, **ON_GPU)
    train(tmp_path / "moved", "--resume", **ON_GPU)
    assert summary(tmp_path / "moved")["device"] != "cpu"
    assert summary(tmp_path / "moved")["weights_sha256"] == summary(tmp_path / "whole")["weights_sha256"]


def with_adaptive_pooling(recipe):
    def loss(model, batch):
        pooled = torch.nn.functional.adaptive_avg_pool2d(model[0].weight[None, None], (4, 3))
        return toy_loss(model, batch) + pooled.square().mean()

    return replace(recipe, loss=loss)


@pytest.mark.gpu(1)
def test_shards_name_an_operation_that_is_not_deterministic(tmp_path):
    job = start_training(tmp_path, *TOY, "--shards", 2, hook=toy(with_adaptive_pooling), **ON_GPU).wait(1)
    assert "adaptive_avg_pool2d_backward_cuda has no deterministic algorithm" in job.output
