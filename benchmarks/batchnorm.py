"""Whole uVAE steps on two CPU processes, with BatchNorm's sums through anyrank's socket and through gloo.

The two take turns, step by step, within one run.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from timing import DEVICE, Row, Setup, compare

import anyrank
from anyrank.trainers.distributed.spawn import start_processes
from anyrank.trainers.trainer import Trainer

WARMUP_STEPS = 4


def run_rank(folder: Path, batch_size: int, rounds: int) -> None:
    seconds: dict[str, list[float]] = {"the socket": [], "gloo's all-reduce": []}
    train_batch = Trainer._train_batch

    def take_turns(trainer: Trainer, batch: Any) -> None:
        name = list(seconds)[trainer.progress.step % 2]
        batch_norm = trainer.context.batch_norm
        all_reduce = batch_norm.all_reduce if name == "the socket" else dist.all_reduce
        started = time.perf_counter()
        with patch.object(batch_norm, "all_reduce", all_reduce):
            train_batch(trainer, batch)
        if trainer.progress.step > WARMUP_STEPS and batch[0].global_batch_size == batch_size:
            seconds[name].append(time.perf_counter() - started)

    options = {"size": 128, "batch_size": batch_size, "max_steps": WARMUP_STEPS + 2 * rounds, "threads": 1}
    with patch.object(Trainer, "_train_batch", take_turns), patch.object(sys, "stdout", sys.stderr):
        anyrank.train("uvae", out=folder / "run", wandb="disabled", **options)
    if os.environ["RANK"] == "0":
        (folder / "seconds.json").write_text(json.dumps(seconds))


def measure(setup: Setup) -> Iterator[Row]:
    if DEVICE.type != "cpu":
        return
    for batch_size in (8, 32):
        with tempfile.TemporaryDirectory() as folder:
            start_processes([__file__, folder, str(batch_size), str(2 * setup.rounds)], world_size=2)
            seconds = json.loads(Path(folder, "seconds.json").read_text())
        yield from compare(f"uvae step on 2 processes, batch {batch_size}, BatchNorm through the socket", seconds)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
