"""Each fault ends the job with one message and a status, and leaves a run that resumes."""

import math
import os
import re
import signal
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from jobs import ACCELERATE, ANYRANK, command, rows, start_training, summary, train, weights
from toys import TOY, during_step, rank, small, toy, toy_loss

from anyrank.arguments import parse_training
from anyrank.launch.signals import StopRequest
from anyrank.trainers.batching.sampler import GlobalBatchSampler
from anyrank.trainers.checkpoint.serialization import read_checkpoint
from anyrank.trainers.memory.advice import MemoryUse

FRESH_INTERPRETERS = True

SAVING = [*TOY, "--epochs", 2, "--checkpoint-every", 2]
ENDLESS = ["--epochs", 10**6]
PROMPTLY = 25  # seconds: under the 30 that torchrun allows, and far under a collective's own timeout


def assert_resumes(out, step, hook=None):
    assert f"resumed at step {step}\n" in train(out, "--resume", "--max-steps", step + 2, hook=hook or toy()).output
    assert [row["step"] for row in rows(out)] == list(range(1, step + 3))


@pytest.mark.parametrize(
    ("number", "start_method", "everyone"),
    [
        (signal.SIGTERM, "fork", True),
        (signal.SIGINT, "fork", True),
        (signal.SIGUSR1, "fork", False),
        (signal.SIGHUP, "fork", True),
        pytest.param(signal.SIGTERM, "spawn", True, marks=pytest.mark.long),
    ],
)
def test_a_signal_stops_all_ranks_at_one_step_with_workers_running(number, start_method, everyone, tmp_path):
    flags = [*TOY, *ENDLESS, "--workers", 1, "--start-method", start_method, "--wandb", "offline"]
    job = start_training(tmp_path, *flags, processes=2, hook=toy()).until_step(tmp_path, 7)
    assert len(job.family()) >= 6
    job.send(number, None if everyone else job.processes[1:]).wait(128 + number, PROMPTLY)
    assert job.output.count(f"anyrank train --resume --out {tmp_path}") == 1
    assert "Traceback" not in job.output
    assert summary(tmp_path)["status"] == "stopped"
    job.until(lambda: not job.family(), PROMPTLY)
    assert_resumes(tmp_path, summary(tmp_path)["steps"])


def test_a_second_ctrl_c_does_not_wait_for_a_step_that_hangs(tmp_path):
    job = start_training(tmp_path, *SAVING, hook=during_step(4, time.sleep, 600)).until_step(tmp_path, 3)
    time.sleep(0.5)
    job.send(signal.SIGINT)
    time.sleep(1.5)
    assert "Interrupted" in job.send(signal.SIGINT).wait(130, PROMPTLY).output
    assert_resumes(tmp_path, 2)


def stall_without_running_handlers():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # As in a collective, the main thread does not wake.
    time.sleep(600)


def test_a_second_ctrl_c_does_not_wait_for_native_code_either(tmp_path):
    job = start_training(tmp_path, *SAVING, hook=during_step(4, stall_without_running_handlers)).until_step(tmp_path, 3)
    time.sleep(0.5)
    job.send(signal.SIGINT).until(lambda: "Press Ctrl-C again" in job.output)
    time.sleep(0.6)
    assert "Interrupted" in job.send(signal.SIGINT).wait(130, PROMPTLY).output


STUCK_RECIPE = """
import os, pathlib, time, torch, anyrank
def loss(model, batch, step):
    if step == 2 and os.environ["RANK"] == "0":
        pathlib.Path("stuck").touch()
        time.sleep(600)
    return model(batch)[:, 0]
def recipe():
    return anyrank.Recipe(model=torch.nn.Linear(4, 1), train=list(torch.ones(400, 4)), loss=loss)
"""


@pytest.mark.parametrize("from_terminal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_second_ctrl_c_quits_all_processes(from_terminal, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK_RECIPE)
    job = command(*OWN, "--model", "stuck.py", "--log-with", "none", "--no-rehearse", "--out", "run", cwd=tmp_path)
    job.until((tmp_path / "stuck").exists)
    assert len(job.processes[0].children()) == 2
    receivers = job.family() if from_terminal else job.processes
    job.send(signal.SIGINT, receivers).until(lambda: "Press Ctrl-C again" in job.output)
    time.sleep(1)
    assert job.poll() == [None]  # The launcher's copy of the first press was not taken for a second one.
    job.send(signal.SIGINT, receivers).wait(130, PROMPTLY)
    assert job.output.count("anyrank: ") == job.output.count("anyrank: Interrupted.") == 1
    assert job.output.count("Press Ctrl-C again") == 1
    assert not job.family()


def lose_the_terminal_and_print():
    terminal, device = os.openpty()
    for descriptor in (1, 2):
        os.dup2(device, descriptor)
    os.close(terminal)
    print("a line of the recipe's own", flush=True)
    signal.raise_signal(signal.SIGHUP)


def test_sighup_saves_although_printing_fails(tmp_path):
    start_training(tmp_path, *SAVING, hook=during_step(3, lose_the_terminal_and_print)).wait(129)
    assert summary(tmp_path)["status"] == "stopped"
    assert_resumes(tmp_path, 3)


def as_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    during_step(3, signal.raise_signal, signal.SIGHUP)()


def test_a_run_under_nohup_goes_on(tmp_path):
    train(tmp_path, *SAVING, hook=as_under_nohup)
    assert summary(tmp_path)["status"] == "done"


def test_a_copy_of_ctrl_c_that_interrupts_the_handler_is_no_second_one(monkeypatch):
    request = StopRequest()
    copies = [signal.SIGINT]

    def interrupted_clock():
        if copies:
            request._handle(copies.pop(), None)
        return 1000.0

    monkeypatch.setattr("anyrank.launch.signals.time", Mock(monotonic=interrupted_clock))
    try:
        request._handle(signal.SIGINT, None)
    except KeyboardInterrupt:
        pytest.fail("The copy has quit without saving.")
    assert (request.signal, copies) == (signal.SIGINT, [])


def lose_the_reader_and_interrupt():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_saves_even_if_it_has_ended_the_program_that_read_the_output(tmp_path):
    start_training(tmp_path, *SAVING, hook=during_step(3, lose_the_reader_and_interrupt)).wait(130)
    assert summary(tmp_path)["status"] == "stopped"
    assert_resumes(tmp_path, 3)


def fourth_batch():
    return list(GlobalBatchSampler(18, 4, seed=0, training=True))[3].indices


def with_non_finite(recipe, where):
    culprit = recipe.train.tensors[0][fourth_batch()[-1]]  # the last of a batch goes to the last rank

    def loss(model, batch):
        losses, guilty = toy_loss(model, batch), (batch[0] == culprit).all(1)
        if where == "loss":
            return losses + torch.where(guilty, math.inf, 0)
        return losses + (losses * 0 + ~guilty).sqrt()  # finite, with an infinite slope

    if where == "input":
        culprit[0] = math.nan
        return recipe
    return replace(recipe, loss=loss)


def without_fingerprint(recipe, **settings):
    recipe.train.fingerprint = "mended data is not the point here"
    return with_non_finite(recipe, **settings) if settings else recipe


@pytest.mark.parametrize(
    ("where", "what", "samples"),
    [
        ("input", "loss", f"input is not finite: {fourth_batch()[-1]}."),
        ("loss", "loss", f"such a loss: {fourth_batch()[-1]}."),
        ("slope", "gradient", f"in the batch: {', '.join(map(str, sorted(fourth_batch())))}."),
    ],
)
def test_a_non_finite_value_on_one_rank_stops_the_run_before_the_weights(where, what, samples, tmp_path):
    job = start_training(tmp_path, *SAVING, processes=2, hook=toy(without_fingerprint, where=where)).wait(1)
    assert job.output.count(f"The {what} of step 4 is not finite") == job.output.count(samples) == 1
    assert "Traceback" not in job.output
    assert summary(tmp_path)["status"] == "failed"
    stored = [weights(tmp_path), *(read_checkpoint(file)["model"] for file in tmp_path.glob("checkpoints/*"))]
    assert all(tensor.isfinite().all() for state in stored for tensor in state.values())
    assert_resumes(tmp_path, 2, toy(without_fingerprint))


def with_steep_loss(recipe):
    return replace(recipe, loss=lambda model, batch: 1e3 * toy_loss(model, batch))


def test_weights_that_overflow_are_not_saved(tmp_path):
    train(tmp_path, *SAVING, "--optimizer", "sgd", "--max-steps", 1, hook=toy(with_steep_loss))
    job = start_training(tmp_path, "--resume", "--lr", 1e38, hook=toy(with_steep_loss)).wait(1)
    assert "is not finite after step 2, so nothing was saved" in job.output
    train(tmp_path, "--resume", "--lr", 1e-6, hook=toy(with_steep_loss))
    assert summary(tmp_path)["status"] == "done"


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize(
    ("fault", "on_rank", "statuses", "message"),
    [
        ([divide_by_zero], 1, 1, "ZeroDivisionError"),
        ([divide_by_zero], 0, 1, "Training failed on rank 0"),
        (
            [torch.empty, 2**50],
            2,
            1,
            "Out of memory on rank 2. Raise --accumulate, lower --batch-size",
        ),
        ([signal.raise_signal, signal.SIGKILL], 1, [1, -9, 1], "Rank 1 died"),
        ([signal.raise_signal, signal.SIGKILL], 0, [-9, 1, 1], "rank 0"),
    ],
)
def test_a_failure_on_one_rank_ends_the_job_and_is_told_once(fault, on_rank, statuses, message, tmp_path):
    job = start_training(tmp_path, *SAVING, processes=3, hook=during_step(4, *fault, on_rank=on_rank))
    job.until(lambda: rows(tmp_path)).wait(statuses, PROMPTLY)
    assert job.output.count("anyrank: ") == job.output.lower().count(message.lower()) == 1
    assert job.output.count("Traceback") == (fault == [divide_by_zero])
    assert "gloo" not in job.output
    assert_resumes(tmp_path, 2)


def hang_or_fail():
    during_step(4, time.sleep, 600, on_rank=0, after=during_step(4, divide_by_zero, on_rank=1))()


def test_a_rank_that_is_busy_elsewhere_ends_too(tmp_path):
    job = start_training(tmp_path, *SAVING, processes=2, hook=hang_or_fail).until(lambda: rows(tmp_path))
    job.wait(1, PROMPTLY)
    assert "ZeroDivisionError" in summary(tmp_path)["error"]


def stall():
    time.sleep(600)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_stalled_rank_ends_the_job_and_is_located(processes, tmp_path):
    hook = during_step(4, stall, on_rank=processes - 1)
    job = start_training(tmp_path, *SAVING, "--timeout", 3, processes=processes, hook=hook).wait(1)
    assert job.output.count("No progress for 3 s") == 1
    assert f"rank {processes - 1} is at {__file__}:{stall.__code__.co_firstlineno + 1} in stall" in job.output
    assert_resumes(tmp_path, 2)


class HangingSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        stall()


def with_hanging_samples(recipe):
    return replace(recipe, train=HangingSamples())


def with_hanging_loss(recipe):
    return replace(recipe, loss=lambda model, batch: stall())


@pytest.mark.parametrize(("change", "processes"), [(with_hanging_samples, 2), (with_hanging_loss, 1)])
def test_a_hang_before_training_obeys_the_timeout(change, processes, tmp_path):
    job = start_training(tmp_path, *TOY, "--timeout", 2, processes=processes, hook=toy(change)).wait(1)
    assert job.output.count("No progress for 2 s") == 1
    assert job.output.count(" in stall") == processes


def with_slow_download(recipe):
    time.sleep(5 * (rank() == 0))
    return recipe


def test_building_the_recipe_may_take_longer_than_the_timeout(tmp_path):
    train(tmp_path, *SAVING, "--timeout", 3, processes=2, hook=toy(with_slow_download))


@pytest.mark.parametrize(
    ("flags", "world_size", "is_on_gpu", "named"),
    [
        ("--batch-size 1", 1, False, "--recompute --precision"),
        ("--batch-size 8 --accumulate 4 --recompute --precision bf16", 2, True, ""),
        ("--batch-size 8", 2, True, "--accumulate --batch-size GPUs --recompute --precision"),
        ("--batch-size 8 --shards 4 --workers 2 --recompute", 2, False, "--shards --batch-size --precision --workers"),
    ],
)
def test_the_advice_on_memory_names_only_what_can_help(flags, world_size, is_on_gpu, named):
    options = parse_training(["--model", "any.py", *flags.split()])
    advice = MemoryUse(world_size, is_on_gpu, options, is_training=True).advice(is_on_gpu=is_on_gpu)
    assert re.findall(r"--[\w-]+|GPUs", advice) == named.split()


def fill_disk_at(file):
    file.symlink_to("/dev/full")


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(tmp_path):
    hook = during_step(4, fill_disk_at, tmp_path / "checkpoints/.step-000000004.safetensors.partial")
    job = start_training(tmp_path, *SAVING, "--keep-checkpoints", 1, processes=2, hook=hook).wait(1)
    assert job.output.count("step-000000004.safetensors: No space left on device") == 1
    assert "Traceback" not in job.output
    assert_resumes(tmp_path, 2)


def test_an_unwritable_folder_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    job = start_training(tmp_path / "file/run", *TOY, processes=2, hook=toy()).wait(2)
    assert job.output.count(f"Cannot write to {tmp_path}/file/run: Not a directory") == 1


def test_two_jobs_cannot_share_a_folder(tmp_path):
    first = start_training(tmp_path, *SAVING, hook=during_step(4, stall)).until_step(tmp_path, 3)
    assert "Another job is writing to" in start_training(tmp_path, "--resume", hook=toy()).wait(2).output
    first.kill()
    assert_resumes(tmp_path, 2)


def with_data_by_rank(recipe):
    recipe.train.tensors[0][0, 0] += rank()
    return recipe


def test_ranks_with_different_data_are_refused(tmp_path):
    job = start_training(tmp_path, *TOY, processes=2, hook=toy(with_data_by_rank)).wait(2)
    assert job.output.count("Between rank 0 and rank 1, the contents of the training data changed") == 1


OWN = [*ANYRANK, "train", "--processes", 2]
SIMPLE = [*ACCELERATE, "train.py"]
TORCHRUN = [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port", 0, "train.py"]
LAUNCHERS = [
    pytest.param(OWN, id="own"),
    pytest.param(SIMPLE, id="accelerate", marks=pytest.mark.slow),
    pytest.param(TORCHRUN, id="multi_gpu", marks=pytest.mark.slow),
]


def launch_endless(launcher, out):
    flags = [*small("snn"), *ENDLESS, "--workers", 1, "--checkpoint-every", 2, "--wandb", "offline", "--out", out]
    return command(*launcher, *flags).until_step(out, 4)


def assert_zoo_run_resumes(out):
    steps = rows(out)[-1]["step"] + 2
    assert "resumed at step" in train(out, "--resume", "--max-steps", steps).output
    assert [row["step"] for row in rows(out)] == list(range(1, steps + 1))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_launcher_saves(number, launcher, tmp_path):
    job = launch_endless(launcher, tmp_path)
    has_no_handler = launcher is SIMPLE and number == signal.SIGHUP
    job.send(number, job.processes).wait(-number if has_no_handler else 128 + number, PROMPTLY)
    job.until(lambda: not job.family(), PROMPTLY)
    assert summary(tmp_path)["status"] == "stopped"
    assert job.output.count("anyrank train --resume") == 1
    assert_zoo_run_resumes(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_no_process_outlives_a_killed_launcher(launcher, tmp_path):
    job = launch_endless(launcher, tmp_path)
    assert len(job.family()) >= 4
    job.send(signal.SIGKILL, job.processes).until(lambda: not job.family(), PROMPTLY)
    assert_zoo_run_resumes(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [OWN, pytest.param(TORCHRUN, marks=pytest.mark.long)], ids=["own", "multi_gpu"])
@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "Rank 1 died"), (signal.SIGSTOP, "1 does not answer")]
)
def test_launchers_end_when_a_rank_dies_or_freezes(launcher, number, message, tmp_path):
    job = launch_endless([*launcher, "--timeout", 8], tmp_path)
    second = [child for child in job.processes[0].children() if child.environ().get("RANK") == "1"]
    job.send(number, second).wait(1, PROMPTLY if number == signal.SIGKILL else 90)
    assert job.output.count(message) == 1
    job.until(lambda: not job.family(), PROMPTLY)
    assert_zoo_run_resumes(tmp_path)
