"""`anyrank train` as a contender that takes turns."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from turns import AfterStep, Contender

import anyrank
from anyrank import cli
from anyrank.launch.imports import load_libraries

WORKLOADS = Path(__file__).absolute().with_name("workloads.py")
EVERYDAY = WORKLOADS.with_name("everyday.py")


def anyrank_with(*flags: object, processes: int = 1, independent_runs: int = 1) -> Contender:
    return Contender("ours.train", tuple(map(str, flags)), processes, independent_runs)


def train(after_step: AfterStep, *flags: str) -> None:
    """All that the loop does between two steps counts in the time: loading, logging and the guards."""
    load_libraries()  # The command does this first, and `_counting` would forestall it.
    with _counting("_train_batch", after_step):
        cli.main(["train", "--epochs", "10000", *flags])


def train_in_python(after_step: AfterStep, model: str) -> None:
    """This is how a notebook trains."""
    with _counting("_train_batch", after_step):
        anyrank.train(model, epochs=10_000)


def validate(after_step: AfterStep, model: str) -> None:
    """A batch of validation counts as a step."""
    load_libraries()
    with _counting("_after_evaluation_batch", after_step):
        cli.main(["train", "--model", model, "--epochs", "10000", "--val-every", "1"])


def _counting(name: str, after_step: AfterStep) -> AbstractContextManager[Any]:
    from anyrank.trainers.trainer import Trainer

    method = getattr(Trainer, name)

    def call_and_count(trainer: Trainer, *args: Any) -> None:
        method(trainer, *args)
        after_step(lambda: _clocks_stopped(trainer))

    return patch.object(Trainer, name, call_and_count)


@contextmanager
def _clocks_stopped(trainer: Any) -> Iterator[None]:
    """The other contenders' turns are no part of this job.

    They must neither add to the guards' budget, nor look like other programs that keep the cores busy.
    """
    from anyrank.launch.busy_cores import CpuTimes, read_cpu_times

    before = read_cpu_times()
    yield
    after = read_cpu_times()
    hooks = {type(hook).__name__: hook for hook in trainer.hooks}
    hooks["Guards"]._started_at += after.wall - before.wall
    core_sharing = hooks["ShareCores"].core_sharing
    for meter in filter(None, [core_sharing._thread_meter, core_sharing._gloo_meter]):
        totals = zip(meter._start, before, after, strict=True)
        meter._start = CpuTimes(*(start + now - then for start, then, now in totals))
