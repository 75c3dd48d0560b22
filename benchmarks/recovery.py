"""What it costs to be ready for running out of memory, in a run that never does.

One run takes turns of a few steps with and without that. Two separate runs would differ by more than it costs.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ours import EVERYDAY, WORKLOADS
from timing import Row, Setup, compare, train_quietly

from anyrank.trainers.memory.recovery import Recovery
from anyrank.trainers.steps.update import Update
from anyrank.trainers.trainer import Trainer

ROUNDS = 100
# Each with the steps of one turn.
WORKS = {
    "an MLP on a table": (f"{EVERYDAY}:table", 32),
    "an MLP with dropout": (f"{WORKLOADS}:mlp", 10),
    "a transformer": (f"{WORKLOADS}:transformer", 1),
    "ResNet-18": (f"{WORKLOADS}:resnet", 1),
}


def seconds_of_turns(model: str, steps: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {"anyrank": [], "the same steps, unprepared": []}
    take_step = Trainer._train_batch
    unprepared = ExitStack()

    def timed(trainer: Trainer, batch: Any) -> None:
        turn, position = divmod(trainer.progress.step, steps)
        if position == 0:
            unprepared.close()
            list(seconds.values())[turn % 2].append(0.0)
        if position == 0 and turn % 2:
            unprepared.enter_context(patch.object(Recovery, "begin_attempt", lambda *_: None))
            unprepared.enter_context(patch.object(Recovery, "end_attempt", lambda _: None))
            unprepared.enter_context(patch.object(Update, "run", lambda update: update._step()))
        started = time.perf_counter()
        take_step(trainer, batch)
        list(seconds.values())[turn % 2][-1] += (time.perf_counter() - started) / steps

    with unprepared, patch.object(Trainer, "_train_batch", timed):
        train_quietly(model, epochs=10**4, max_steps=2 * steps * (ROUNDS + 1))
    return {name: turns[1:] for name, turns in seconds.items()}


def measure(_setup: Setup) -> Iterator[Row]:
    for title, (model, steps) in WORKS.items():
        yield from compare(f"a step of {title}", seconds_of_turns(model, steps))
