"""Training with --shards in several ways, and comparing the runs to the last bit."""

import signal

import torch
from jobs import CPU_ONLY, rows, start_training, summary, weights
from toys import during_step

DEADLINE = 900


def results_in(row):
    return {name: value for name, value in row.items() if name.startswith(("step", "lr", "train/", "val/", "weights"))}


def assert_same_bits(out, reference):
    for key in ("status", "steps", "weights_sha256", "val", "test", "best_step"):
        assert summary(out)[key] == summary(reference)[key]
    assert list(map(results_in, rows(out))) == list(map(results_in, rows(reference)))
    for name in ("model", "best"):
        expected = weights(reference, name)
        assert all(torch.equal(tensor, expected[key]) for key, tensor in weights(out, name).items())


def train_killed_and_moved(out, flags, steps, env=CPU_ONLY):
    """It starts on 2 processes, is killed, goes on with 3, is stopped, and ends on 1."""
    flags = [*flags, "--max-steps", steps, "--checkpoint-every", steps // 5]
    kill = during_step(steps // 3, signal.raise_signal, signal.SIGKILL, on_rank=1, after=None)
    start_training(out, *flags, processes=2, hook=kill, env=env).wait([1, -signal.SIGKILL], DEADLINE)

    # A job is also saved before its first validation.
    validated = [row["step"] for row in rows(out) if any(name.startswith("val/") for name in row)]
    newest = max([steps // 5, *validated[:1]])

    resume = ["--resume", "--max-steps", steps]
    stop = during_step(2 * steps // 3, signal.raise_signal, signal.SIGTERM, after=None)
    job = start_training(out, *resume, processes=3, hook=stop, env=env).wait(128 + signal.SIGTERM, DEADLINE)
    assert f"resumed at step {newest}" in job.output
    assert summary(out)["processes"] == 3

    job = start_training(out, *resume, env=env).wait(seconds=DEADLINE)
    assert f"resumed at step {2 * steps // 3}" in job.output
    assert summary(out)["processes"] == 1


def assert_one_hash_after_200_steps(folder, flags, env=CPU_ONLY):
    flags = [*flags, "--shards", 4, "--batch-size", 8, "--epochs", 200, "--val-every", 50]
    for processes in (1, 2, 3):
        out = folder / str(processes)
        start_training(out, *flags, "--max-steps", 200, processes=processes, env=env).wait(seconds=DEADLINE)
        assert (summary(out)["processes"], summary(out)["steps"]) == (processes, 200)
        assert_same_bits(out, folder / "1")
    train_killed_and_moved(folder / "moved", flags, steps=200, env=env)
    assert_same_bits(folder / "moved", folder / "1")
    assert [warning for warning in summary(folder / "moved")["warnings"] if "processes" in warning] == []
