"""The memory that one training step of the two-view model needs, with and without --accumulate and --recompute.

It is the peak of all live tensors during the step, less those that were there before it: weights, the optimizer's
state and the batch. So it counts activations, views and gradients, and is the same whatever the allocator.
"""

import os
from collections.abc import Iterator
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from timing import DEVICE, Row, Setup, compare_memory, train_quietly

SETTINGS: dict[str, dict[str, Any]] = {
    "--recompute": {"recompute": True},
    "--accumulate 8": {"accumulate": 8},
    "--accumulate 8 --recompute": {"accumulate": 8, "recompute": True},
}


def peak_of_a_step(settings: dict[str, Any]) -> float:
    """In MiB, for the second step of a real run."""
    from anyrank.trainers.trainer import Trainer

    step, peaks = Trainer._train_batch, list[int]()

    def measured(trainer: Any, batch: Any) -> None:
        with torch.profiler.profile(profile_memory=True) as profiler:
            step(trainer, batch)
        events = profiler.profiler.kineto_results.events()
        own = [each for each in events if each.name() == "[memory]" and each.device_type().name == DEVICE.type.upper()]
        peaks.append(max(accumulate(each.nbytes() for each in sorted(own, key=lambda each: each.start_ns()))))

    with patch.object(Trainer, "_train_batch", measured):
        train_quietly("barlow", size=48, batch_size=32, max_steps=2, target=[], **settings)
    return peaks[1] / 2**20


def measure(_setup: Setup) -> Iterator[Row]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    plain = peak_of_a_step({})
    for title, settings in SETTINGS.items():
        yield compare_memory(f"barlow step, batch 32, {title}", peak_of_a_step(settings), "neither option", plain)
