"""A log of the collectives that this rank has reached in the current step.

All ranks must reach the same collectives in the same order. If BatchNorm runs in a branch that only some ranks take,
they wait for each other for ever, or add up sums that do not belong together. Comparing the logs shows where.
"""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..locations import SourceLocation, is_user_frame, user_location
from ..patches import replacing

TORCH_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "barrier"),
    *("broadcast", "broadcast_object_list", "gather", "reduce", "reduce_scatter", "scatter"),
)
LOGGED_ELSEWHERE = ("anyrank.trainers.", "torch.nn.modules.")  # These modules make the collectives of BatchNorm.


class CollectiveForbidden(Exception):
    """The recipe has called a collective while one rank was running it alone."""


class Entry(NamedTuple):
    description: str
    location: tuple[str, int] | None = None  # The user's file and line, if their code led here.


class CollectiveLog:
    def __init__(self) -> None:
        # The two are replaced together, because the watchdog's thread reads them.
        self.current: tuple[int, list[Entry]] = (0, [])
        self.rank_asked_at: SourceLocation | None = None  # The latest line of the user's code that asked for its rank.
        self.count_in_backward = 0  # Of the collectives since the latest backward pass began.
        self._in_recipe = False
        self._is_forbidden = False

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

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Run the recipe's functions inside this context."""
        self._in_recipe = True
        try:
            yield
        finally:
            self._in_recipe = False
        self.record("the end of the forward pass")

    def watch_backward(self, loss: Tensor) -> None:
        """Record the end of the backward pass from `loss`, before DDP begins to wait for the other ranks."""

        def on_backward(_grad: Tensor) -> None:
            self.count_in_backward = 0
            self._in_recipe = True  # An autograd function of the recipe's may call a collective too.
            self.after_backward(end_backward)

        def end_backward() -> None:
            self._in_recipe = False
            self.record("the end of the backward pass")

        if loss.requires_grad:
            loss.register_hook(on_backward)

    @staticmethod
    def after_backward(callback: Callable[[], None]) -> None:
        """Call this during a backward pass. The callbacks run in the order in which they were given."""
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    @contextmanager
    def forbidden(self) -> Iterator[None]:
        self._is_forbidden = True
        try:
            yield
        finally:
            self._is_forbidden = False

    @contextmanager
    def watching_torch_distributed(self, *, on_cpu: bool) -> Iterator[None]:
        """Also log the collectives that a recipe calls by itself. All ranks must enter this context together."""
        # gloo aborts if two different collectives meet. After a barrier in a group of their own, they never do.
        group: Any = dist.new_group() if on_cpu else None
        barrier = dist.barrier
        real_get_rank = dist.get_rank

        def watched(collective: Callable[..., Any], name: str) -> Callable[..., Any]:
            @wraps(collective)
            def call(*args: Any, **kwargs: Any) -> Any:
                if self._is_forbidden:
                    raise CollectiveForbidden
                if self._in_recipe and not sys._getframe(1).f_globals.get("__name__", "").startswith(LOGGED_ELSEWHERE):
                    self.record(f"torch.distributed.{name}", user_location())
                    if group and kwargs.get("group") in (None, dist.group.WORLD):
                        barrier(group)
                return collective(*args, **kwargs)

            return call

        def get_rank(*args: Any, **kwargs: Any) -> int:
            if is_user_frame(sys._getframe(1)):
                self.rank_asked_at = user_location()
            return real_get_rank(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(replacing(dist, "get_rank", get_rank))
            for name in TORCH_COLLECTIVES:
                stack.enter_context(replacing(dist, name, watched(getattr(dist, name), name)))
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
                "BatchNorm and torch.distributed need every rank. Run the layer on all ranks, even if it gets no "
                "sample, and always use its output. Or put LayerNorm or GroupNorm in the branch. "
                "With --shards K, BatchNorm sees one shard and needs no other rank."
            )
            return "\n".join(lines)
    return None
