"""A communication hook for DDP, which sums the gradients over the ranks and keeps that apart from other collectives.

DDP sends a bucket of gradients as soon as it is full. But a rank that has skipped a layer fills its buckets earlier
than the others. If BatchNorm also all-reduces during the backward pass, the ranks then start their collectives in
different orders, and NCCL hangs or adds up tensors that do not belong together.

So the buckets have a process group of their own, and they wait until the backward pass has made its last other
collective. That loses little: under plain DDP, each SyncBatchNorm has to wait for the bucket before it anyway.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collective_log import CollectiveLog
from .gate import Note, note_of


class GradientSum:
    """Each DDP wrapper needs one of its own."""

    def __init__(self, group: Any, collectives: CollectiveLog, used_parameters: Tensor) -> None:
        """After the last bucket, DDP itself all-reduces a tensor like `used_parameters`."""
        self.group = group
        self.collectives = collectives
        self._after_last_bucket = note_of("all_reduce", group, used_parameters)
        self._other_collectives: int | None = None  # The most that any backward pass has made so far.
        self._waiting: list[Tensor] = []
        self._sending: list[Any] = []

    def on_bucket(self, _state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self._waiting.append(bucket.buffer())
        made = self.collectives.count_in_backward
        are_others_over = self._other_collectives is not None and made >= self._other_collectives
        if bucket.is_last():
            self._other_collectives = max(made, self._other_collectives or 0)
            self.collectives.record("the last all-reduce of the gradients")
            self.collectives.after_backward(self._finish)  # This runs before DDP looks at any bucket's result.
        if are_others_over or bucket.is_last():
            self._send([self._after_last_bucket] if bucket.is_last() else [])

        result: torch.futures.Future[Tensor] = torch.futures.Future()
        result.set_result(bucket.buffer())
        return result

    def forget_attempt(self) -> None:
        """The backward pass was cut short. The next may make other collectives, as recomputing a BatchNorm does."""
        self._finish()
        self._waiting = []
        self._other_collectives = None

    def _send(self, following: list[Note]) -> None:
        self.collectives.gate.enter(*(note_of("all_reduce", self.group, each) for each in self._waiting), *following)
        self._sending += [dist.all_reduce(each, group=self.group, async_op=True) for each in self._waiting]
        self._waiting = []

    def _finish(self) -> None:
        """With NCCL, only the GPU's stream waits here, and the host goes on."""
        for work in self._sending:
            work.wait()
        self._sending = []
