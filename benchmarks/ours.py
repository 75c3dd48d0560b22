"""`anyrank train` as a contender that takes turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from turns import AfterStep, Contender

from anyrank import cli

WORKLOADS = Path(__file__).absolute().with_name("workloads.py")


def anyrank_with(*flags: object, processes: int = 1, independent_runs: int = 1) -> Contender:
    return Contender("ours.train", tuple(map(str, flags)), processes, independent_runs)


def train(after_step: AfterStep, *flags: str) -> None:
    """All that the loop does between two steps counts in the time: loading, logging and the guards."""
    from anyrank.trainers.trainer import Trainer

    train_batch = Trainer._train_batch

    def train_batch_and_count(trainer: Trainer, batch: Any) -> None:
        train_batch(trainer, batch)
        after_step(lambda: _clocks_stopped(trainer))

    with patch.object(Trainer, "_train_batch", train_batch_and_count):
        cli.main(["train", "--epochs", "10000", *flags])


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
