"""One run, any number of processes."""

import functools
from dataclasses import replace

import pytest
import torch
from jobs import ACCELERATE, ROOT, command, free_port, largest_gap, rows, summary, train, weights
from toys import SMALL_ZOO, TOY, small, toy, toy_loss, with_noisy_data, zoo_with_quick

from anyrank.trainers import rand

EXACT = ["--precision", "fp64", "--max-steps", 20]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def run(model, *flags):
        out = tmp_path_factory.mktemp(model)
        train(out, *small(model), *EXACT, *flags)
        return out

    return run


def assert_same_run(out, reference):
    assert summary(out)["steps"] == summary(reference)["steps"] == 20
    for name in ("model", "best"):
        assert largest_gap(weights(out, name), weights(reference, name)) < 1e-9
    assert summary(out)["val"] == pytest.approx(summary(reference)["val"], abs=1e-9, rel=0)
    for row, expected in zip(rows(out), rows(reference), strict=True):
        scores = {name: value for name, value in expected.items() if name.startswith(("train/", "val/"))}
        assert {name: row[name] for name in scores} == pytest.approx(scores, abs=1e-9, rel=0)


@pytest.mark.parametrize("processes", [pytest.param(2, marks=SLOW), 3])
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_zoo_is_the_same_on_several_processes(model, processes, alone, tmp_path):
    job = train(tmp_path, *small(model), *EXACT, processes=processes)
    assert "10 train" in job.output
    assert "Warning" not in job.output
    assert_same_run(tmp_path, alone(model))


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_the_compared_runs_learn_in_every_layer_and_feel_their_augmentation(model, alone):
    final, early = weights(alone(model)), weights(alone(model, "--max-steps", 1))
    still = [name for name in final if name.endswith("weight") and torch.equal(final[name], early[name])]
    assert not still
    assert all(tensor.dtype != torch.float32 for tensor in final.values())
    plain = {
        "uvae": ["--occlusion", 0],
        "snn": ["--shift", 0, "--rotate", 0, "--erase", 0],
    }.get(model, ["--transforms"])
    assert largest_gap(early, weights(alone(model, "--max-steps", 1, *plain))) > 1e-4


@pytest.mark.parametrize("model", zoo_with_quick("hebbian"))
def test_accumulation_with_padding_samples_and_forked_workers(model, alone, tmp_path):
    flags = ["--accumulate", 2]
    train(tmp_path, *small(model), *EXACT, *flags, "--workers", 1, processes=3)
    assert_same_run(tmp_path, alone(model, *flags))


@pytest.mark.parametrize(
    ("model", "processes", "flags"),
    [
        pytest.param("hebbian", 1, ["--start-method", "spawn"], marks=SLOW),
        ("snn", 1, ["--start-method", "fork", "--no-persistent-workers"]),
        *(pytest.param(model, 2, ["--start-method", "spawn"], marks=pytest.mark.long) for model in SMALL_ZOO),
    ],
)
def test_workers_change_nothing(model, processes, flags, alone, tmp_path):
    train(tmp_path, *small(model), *EXACT, "--workers", 1, *flags, processes=processes)
    assert_same_run(tmp_path, alone(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["uvae", *(pytest.param(name, marks=pytest.mark.long) for name in ("snn", "hebbian", "barlow"))]
)
def test_two_launchers_join_as_two_machines(model, alone, tmp_path):
    launch = [*ACCELERATE, "--config_file", ROOT / "accelerate_configs/multi_node.yaml"]
    launch += ["--main_process_port", free_port()]
    flags = [*small(model), *EXACT, "--threads", 1, "--wandb", "disabled", "--out", tmp_path]
    for machine in [command(*launch, "--machine_rank", index, "train.py", *flags) for index in (0, 1)]:
        machine.wait()
    assert summary(tmp_path)["processes"] == 2
    assert_same_run(tmp_path, alone(model))


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("model", SMALL_ZOO)
def test_demos_with_their_defaults_are_the_same_on_several_processes(model, seed, tmp_path):
    flags = ["--model", model, *EXACT, "--batch-size", 31 if seed else 7, "--seed", seed]
    for processes in (1, 3):
        train(tmp_path / str(processes), *flags, processes=processes)
    assert_same_run(tmp_path / "3", tmp_path / "1")


def test_a_datasets_own_random_transforms_follow_the_sample(tmp_path):
    flags = [*TOY, *EXACT, "--optimizer", "sgd", "--lr", 0.1]
    train(tmp_path / "one", *flags, hook=toy(with_noisy_data))
    train(tmp_path / "three", *flags, "--workers", 2, processes=3, hook=toy(with_noisy_data))
    assert_same_run(tmp_path / "three", tmp_path / "one")


def with_noisy_loss(recipe, keyed):
    def loss(model, batch, keys):
        noise = rand(keys, 5) if keyed else torch.rand(len(keys), 5)
        return toy_loss(model, (batch[0] + noise, batch[1]))

    return replace(recipe, loss=loss)


@pytest.mark.parametrize("keyed", [True, False])
def test_only_keyed_noise_is_independent_of_the_ranks(keyed, tmp_path):
    for processes in (1, 2):
        flags = [*TOY, *EXACT, "--no-calibrate"]
        train(tmp_path / str(processes), *flags, processes=processes, hook=toy(with_noisy_loss, keyed=keyed))
    assert (largest_gap(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-9) == keyed
