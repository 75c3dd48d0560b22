"""`anyrank train` as a contender that takes turns."""

import time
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
        paused_at = time.perf_counter()
        after_step()
        # The guards may take a share of the job's time. The other contenders' turns are no part of that.
        trainer.guards._started_at += time.perf_counter() - paused_at

    with patch.object(Trainer, "_train_batch", train_batch_and_count):
        cli.main(["train", "--epochs", "10000", *flags])
