"""A log of the collectives that this rank has reached in the current step.

All ranks must reach the same collectives in the same order. If BatchNorm runs in a branch that only some ranks take,
they wait for each other for ever, or add up sums that do not belong together. Comparing the logs shows where.
"""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..locations import SourceLocation, is_user_frame, user_location
from ..patches import replacing
from .gate import Gate


class Entry(NamedTuple):
    description: str
    location: tuple[str, int] | None = None  # The user's file and line, if their code led here.


class CollectiveLog:
    def __init__(self, gate: Gate | None = None) -> None:
        self.gate = gate or Gate()
        # The two are replaced together, because the watchdog's thread reads them.
        self.current: tuple[int, list[Entry]] = (0, [])
        self.rank_asked_at: SourceLocation | None = None  # The latest line of the user's code that asked for its rank.
        self.count_in_backward = 0  # Of the collectives since the latest backward pass began.

    def record(self, description: str, location: SourceLocation | None = None) -> None:
        _, entries = self.current
        entries.append(Entry(description, location))
        self.count_in_backward += 1

    def checksum(self) -> int:
        """Return a hash of the log, small enough for float64 to hold the sum of its squares over the ranks."""
        _, entries = self.current
        return zlib.crc32("\n".join(entry.description for entry in entries).encode()) % 2**18

    def start_next_step(self) -> None:
        number, _ = self.current
        self.current = (number + 1, [])

    def watch_backward(self, loss: Tensor) -> None:
        """Record the end of the backward pass from `loss`, before DDP begins to wait for the other ranks."""

        def on_backward(_grad: Tensor) -> None:
            self.count_in_backward = 0
            self.after_backward(lambda: self.record("the end of the backward pass"))

        if loss.requires_grad:
            loss.register_hook(on_backward)

    @staticmethod
    def after_backward(callback: Callable[[], None]) -> None:
        """Call this during a backward pass. The callbacks run in the order in which they were given."""
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    @contextmanager
    def noting_questions_for_the_rank(self) -> Iterator[None]:
        """A stream or a sampler that splits by rank is refused, and the message then names its line."""
        real_get_rank = dist.get_rank

        def get_rank(*args: Any, **kwargs: Any) -> int:
            if is_user_frame(sys._getframe(1)):
                self.rank_asked_at = user_location()
            return real_get_rank(*args, **kwargs)

        with replacing(dist, "get_rank", get_rank):
            yield


def describe_mismatch(rank: int, log: Sequence[Entry], other_rank: int, other_log: Sequence[Entry]) -> str | None:
    """If two ranks' logs of one step contradict each other, say where. A rank that is only behind is no mismatch."""
    for entry, other_entry in zip(log, other_log, strict=False):
        if entry.description != other_entry.description:
            lines = ["The ranks have taken different branches, and reached different collectives:"]
            for number, (description, location) in sorted([(rank, entry), (other_rank, other_entry)]):
                where = f", at {SourceLocation(*location)}" if location else ""
                lines.append(f"  rank {number} reached {description}{where}")
            lines.append(
                "BatchNorm needs every rank. Run the layer on all ranks, even if it gets no "
                "sample, and always use its output. Or put LayerNorm or GroupNorm in the branch. "
                "With --shards K, BatchNorm sees one shard and needs no other rank."
            )
            return "\n".join(lines)
    return None
