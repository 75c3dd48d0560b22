"""A run that is stopped anywhere and resumed is the run that was never stopped."""

import functools
import json
import os
import pickle
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from files import image_folders, noise, save
from jobs import ROOT, largest_gap, rows, start_training, summary, train, weights
from torch import nn
from torch.utils.data import TensorDataset
from toys import TOY, during_step, small, toy, zoo_with_quick

from anyrank.trainers.checkpoint import serialization
from anyrank.trainers.checkpoint.serialization import read_checkpoint
from anyrank.trainers.trainer import Trainer

FP64 = ("--precision", "fp64")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @functools.cache
    def run(model, processes, *flags):
        out = tmp_path_factory.mktemp(model)
        train(out, *(TOY if model == "toy" else small(model)), *flags, processes=processes, hook=hook_for(model))
        return out

    return run


def hook_for(model):
    return toy() if model == "toy" else None


def assert_same_run(out, reference, tolerance=0.0):
    for name in ("model", "best"):
        assert largest_gap(weights(out, name), weights(reference, name)) <= tolerance
    assert summary(out)["status"] == "done"
    for key in ("steps", "best_epoch"):
        assert summary(out)[key] == summary(reference)[key]
    for key in ("val", "test"):
        assert summary(out)[key] == pytest.approx(summary(reference)[key], abs=tolerance, rel=0)
    for row, expected in zip(rows(out), rows(reference), strict=True):
        results = {name: value for name, value in expected.items() if name.startswith(("step", "lr", "train", "val"))}
        assert {name: row[name] for name in results} == pytest.approx(results, abs=tolerance, rel=0)


def interrupt(out, model, number, step, processes, *flags):
    """A real signal to the last rank, in the middle of `step`."""
    hook = during_step(step, signal.raise_signal, number, on_rank=processes - 1, after=None)
    job = start_training(out, *small(model), *flags, "--checkpoint-every", 4, processes=processes, hook=hook)
    job.wait([1] * (processes - 1) + [-number] if number == signal.SIGKILL else 128 + number)


def resume(out, model, processes, expected_step):
    job = train(out, "--resume", processes=processes, hook=hook_for(model))
    assert f"resumed at step {expected_step}\n" in job.output


# Killed in step 11, the Hebbian net goes back before its phase change; stopped in it, it resumes after.
@pytest.mark.parametrize("model", zoo_with_quick("hebbian"))
@pytest.mark.parametrize(
    ("processes", "number"),
    [
        (1, signal.SIGKILL),
        (2, signal.SIGTERM),
        pytest.param(1, signal.SIGTERM, marks=pytest.mark.long),
        pytest.param(2, signal.SIGKILL, marks=pytest.mark.long),
        pytest.param(3, signal.SIGTERM, marks=slow),
    ],
)
def test_resuming_on_as_many_processes_is_exact(model, processes, number, uninterrupted, tmp_path):
    interrupt(tmp_path, model, number, 11, processes)
    resume(tmp_path, model, processes, 8 if number == signal.SIGKILL else 11)
    assert_same_run(tmp_path, uninterrupted(model, processes))


@pytest.mark.parametrize("model", zoo_with_quick("uvae"))
def test_resuming_on_other_numbers_of_processes(model, uninterrupted, tmp_path):
    interrupt(tmp_path, model, signal.SIGKILL, 6, 2, *FP64)
    interrupt(tmp_path, model, signal.SIGTERM, 8, 1, *FP64, "--resume")
    resume(tmp_path, model, 3, 8)
    assert_same_run(tmp_path, uninterrupted(model, 1, *FP64), 1e-9)


@pytest.mark.parametrize("steps", [9, 10])
def test_pausing_at_the_phase_change_and_between_rows(steps, uninterrupted, tmp_path):
    train(tmp_path, *small("hebbian"), "--log-every", 4, "--max-steps", steps)
    assert (summary(tmp_path)["status"], summary(tmp_path)["test"]) == ("paused", {})
    assert rows(tmp_path)[-1]["step"] == steps
    resume(tmp_path, "hebbian", 1, steps)
    assert_same_run(tmp_path, uninterrupted("hebbian", 1, "--log-every", 4))


def signal_while_validating():
    toy()()
    validate = Trainer.validate

    def signalled(trainer, **how):
        if trainer.progress.epoch == 1:
            signal.raise_signal(signal.SIGTERM)
        return validate(trainer, **how)

    Trainer.validate = signalled


def test_a_signal_need_not_wait_for_validation_to_end(uninterrupted, tmp_path):
    start_training(tmp_path, *TOY, hook=signal_while_validating).wait(143)
    assert (summary(tmp_path)["steps"], summary(tmp_path)["epochs"]) == (10, 1)
    resume(tmp_path, "toy", 1, 10)
    assert_same_run(tmp_path, uninterrupted("toy", 1))


def with_dropout_and_channels_last(recipe):
    layers = [nn.Linear(5, 18), nn.Dropout(), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 2, 3), nn.Flatten()]
    return replace(recipe, model=nn.Sequential(*layers).to(memory_format=torch.channels_last))


def test_unkeyed_draws_channels_last_weights_and_early_stopping_resume_too(tmp_path):
    flags, settings = (
        [*TOY, "--lr", 0.1, "--patience", 2, "--epochs", 99],
        {"hook": toy(with_dropout_and_channels_last)},
    )
    train(tmp_path / "whole", *flags, **settings)
    train(tmp_path / "cut", *flags, "--max-steps", summary(tmp_path / "whole")["steps"] - 3, **settings)
    train(tmp_path / "cut", "--resume", **settings)
    assert summary(tmp_path / "cut")["epochs"] < 99
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def saved_steps(out):
    return sorted(int(file.stem.removeprefix("step-")) for file in out.glob("checkpoints/*.safetensors"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--checkpoint-every", 3, "--keep-checkpoints", 3], [9, 12, 13]),
        (["--checkpoint-minutes", 1e-9, "--keep-checkpoints", 4], [10, 11, 12, 13]),
        ([], [5, 13]),  # A job also saves before its first validation.
    ],
)
def test_checkpoints_by_step_and_by_time(flags, expected, tmp_path):
    train(tmp_path, *TOY, "--max-steps", 13, *flags, processes=2, hook=toy())
    assert saved_steps(tmp_path) == expected


def die_before_the_next_rename():
    os.replace = lambda *_: signal.raise_signal(signal.SIGKILL)


def test_a_kill_during_a_save_leaves_the_only_checkpoint_whole(uninterrupted, tmp_path):
    flags = [*TOY, "--checkpoint-every", 4, "--keep-checkpoints", 1]
    start_training(tmp_path, *flags, hook=during_step(8, die_before_the_next_rename)).wait(-signal.SIGKILL)
    assert (saved_steps(tmp_path), len(list(tmp_path.rglob("*.partial")))) == ([5], 1)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "epo')
    resume(tmp_path, "toy", 1, 5)
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_run(tmp_path, uninterrupted("toy", 1))


@pytest.fixture(scope="module")
def _paused(uninterrupted):
    return uninterrupted("toy", 1, "--max-steps", 7, "--checkpoint-every", 4)


@pytest.fixture
def paused(_paused, tmp_path):
    return shutil.copytree(_paused, tmp_path / "run")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[: len(raw) // 2],
        lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]),
        lambda raw: raw.replace(b'\\"step\\", 7', b'\\"step\\", 6'),
        lambda _: pickle.dumps(Trap()),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, paused, uninterrupted):
    newest = paused / "checkpoints/step-000000007.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    job = train(paused, "--resume", hook=toy(), cwd=paused)
    assert job.output.count(f"warning: The checkpoint {newest} is damaged") == 1
    assert "resumed at step 5" in job.output
    assert newest.with_suffix(".damaged").exists()
    assert not (paused / "sprung").exists()
    assert_same_run(paused, uninterrupted("toy", 1))


def test_a_checkpoint_from_a_later_release_is_not_taken_for_damaged(paused, monkeypatch):
    monkeypatch.setattr(serialization, "FORMAT_VERSION", 0)
    with pytest.raises(RuntimeError, match="format version 2, which needs a newer release"):
        read_checkpoint(paused / "checkpoints/step-000000007.safetensors")


def test_epochs_lr_and_accumulate_may_change_and_are_recorded(paused):
    job = train(paused, "--resume", "--lr", 0.5, "--epochs", 3, "--accumulate", 2, "--max-steps", 9, hook=toy())
    assert job.output.count("warning: --lr changed from 0.001 to 0.5 at step 7") == 1
    train(paused, "--resume", "--workers", 1, hook=toy())
    assert [row["lr"] for row in rows(paused)] == [0.001] * 7 + [0.5] * 8
    assert [note.split()[0] for note in summary(paused)["warnings"]] == ["--epochs", "--accumulate", "--lr"]


def with_other_data(recipe, samples):
    inputs, labels = recipe.train.tensors
    return replace(recipe, train=TensorDataset(inputs[:samples], labels.flip(0)[:samples]))


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("flags", "hook", "message"),
    [
        (["--resume", "--batch-size", 5], toy(), "--batch-size changed from 4 to 5"),
        (["--resume", "--precision", "bf16", "--seed", 1], toy(), "--seed changed from 0 to 1; --precision changed"),
        (["--resume", "--model", "snn"], toy(), "holds a run of toy, not snn"),
        (["--resume"], toy(with_other_data, samples=17), "training data changed from 18 to 17 samples"),
        (["--resume"], toy(with_other_data, samples=18), "contents of the training data changed"),
        (TOY, toy(), "already holds a run"),
    ],
)
def test_another_run_is_refused_and_the_folder_left_alone(flags, hook, message, paused):
    before = snapshot(paused)
    job = start_training(paused, *flags, hook=hook).wait(2)
    assert message in job.output
    assert "Traceback" not in job.output
    assert snapshot(paused) == before
    resume(paused, "toy", 1, 7)


def test_data_may_move_but_not_change(tmp_path):
    out, moved = tmp_path / "run", tmp_path / "moved"
    train(out, "--model", "hebbian", "--data", image_folders(tmp_path / "data"), "--max-steps", 1)
    (tmp_path / "data").rename(moved)
    train(out, "--resume", "--data", moved, "--max-steps", 2)
    save(moved / "test/cat/0.png", noise(99, 8, 10, 3))
    assert "contents of the test data changed" in start_training(out, "--resume").wait(2).output


def test_one_command_starts_resumes_and_leaves_a_finished_run_as_it_is(tmp_path):
    out = tmp_path / "runs/toy"

    def requeue(*flags, status=0):
        return start_training(None, *TOY, "--epochs", 2, "--resume", *flags, hook=toy(), cwd=tmp_path).wait(status)

    assert "resumed" not in requeue("--max-steps", 3).output
    assert "resumed at step 3" in requeue().output
    finished, history = weights(out), rows(out)
    assert "resumed at step 10" in requeue().output
    assert (largest_gap(weights(out), finished), rows(out)) == (0, history)
    requeue("--epochs", 3)
    assert [row["step"] for row in rows(out)] == list(range(1, 16))

    shutil.rmtree(out / "checkpoints")
    assert "a finished run but no checkpoint" in requeue(status=2).output
    start_training(None, *TOY, "--max-steps", 1, hook=toy(), cwd=tmp_path).wait()
    assert (summary(out)["steps"], summary(out.with_name("toy-2"))["steps"]) == (15, 1)


def test_wandb_continues_under_the_same_id(tmp_path):
    train(tmp_path, *TOY, "--max-steps", 2, "--wandb", "offline", hook=toy())
    train(tmp_path, "--resume", "--max-steps", 4, "--wandb", "offline", hook=toy())
    assert len(files := [file.name for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]) == 2
    assert len(set(files)) == 1


def test_a_run_folder_of_format_version_1_still_resumes(tmp_path):
    fixture = ROOT / "tests/fixtures/format-1"
    out = shutil.copytree(fixture / "run", tmp_path / "run")
    assert "resumed at step 11" in train(out, "--resume", "--data", fixture / "data", processes=2).output
    expected = json.loads((fixture / "uninterrupted.json").read_text())
    assert [row["train/loss"] for row in rows(out)] == pytest.approx(expected["losses"], abs=1e-9)
    assert {name: summary(out)["test"][name] for name in expected["test"]} == pytest.approx(expected["test"], abs=1e-9)
