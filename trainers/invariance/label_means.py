"""Means over labels. `F.cross_entropy` divides by the number of labels that are not ignored, or by their weights.

That count differs between the ranks. So the mean is taken apart into its sum and its count, wherever it is called, and
divided by the count of the global batch. No logits leave their rank.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..batching.batch import Batch, MicroBatch
from ..distributed.context import DistributedContext
from ..patches import replacing
from .terms import Sums, add_to

# `F.cross_entropy` and `F.nll_loss` look these up in each call, however they were imported themselves.
KERNELS = {name: getattr(torch._C._nn, name) for name in ("cross_entropy_loss", "nll_loss_nd")}
MEAN, SUM = 1, 2  # These are their codes for `reduction`.

# Takes the number of a mean within its forward pass, and its own count. Returns what to divide by instead, if anything.
Divisor = Callable[[int, Tensor], Tensor | float | None]


class LabelMeans:
    """The means of one forward pass."""

    def __init__(self, divisor: Divisor | None = None) -> None:
        self.divisor = divisor
        self.counts: list[Tensor] = []

    @contextmanager
    def watching(self, *, compiled: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for name, kernel in KERNELS.items():
                stack.enter_context(replacing(torch._C._nn, name, partial(self._loss, kernel)))
            if compiled:
                stack.enter_context(_OutsideOfGraphs())
            yield

    def _loss(self, kernel: Any, input: Tensor, target: Tensor, weight: Any, reduction: int, *others: Any) -> Tensor:
        if reduction != MEAN or target.is_floating_point() or torch.compiler.is_compiling() or _is_traced(target):
            return kernel(input, target, weight, reduction, *others)
        ignore_index, *_ = others
        is_counted = target != ignore_index
        shares = is_counted if weight is None else weight[target.long() * is_counted] * is_counted
        count = shares.sum(dtype=torch.float64)
        divisor = self.divisor(len(self.counts), count) if self.divisor else None
        self.counts.append(count)
        if divisor is None:
            return kernel(input, target, weight, MEAN, *others)
        total = kernel(input, target, weight, SUM, *others)
        return (total / divisor).to(total.dtype)


def _is_traced(target: Tensor) -> bool:
    """Under `torch.compile` or `torch.vmap`, a tensor's count cannot be kept for later."""
    return type(target) is not Tensor or torch._C._are_functorch_transforms_active()


class _OutsideOfGraphs(TorchFunctionMode):
    """Makes `torch.compile` end its graph at these losses, and run them as they are written."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.cross_entropy or function is F.nll_loss:
            return _call_uncompiled(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


@torch.compiler.disable
def _call_uncompiled(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class GlobalLabelCounts:
    """Gives each mean the count of the global batch, times its micro-batch's share of the samples.

    The result then behaves like any mean over the samples. That takes one small all-reduce for each mean. With
    gradient accumulation, all micro-batches run through an extra forward pass first, to be counted.
    """

    def __init__(self, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.begin_batch(None)

    def begin_batch(self, means: int | None) -> None:
        """`means` says how many each forward pass takes. With None, they keep their own counts."""
        self._means = means
        self._ahead: Sums | None = None
        self._is_looking_ahead = False

    def must_look_ahead(self, batch: Batch) -> bool:
        return self._means is not None and len(batch) > 1

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Run all micro-batches inside this context."""
        if self._means is None:
            yield
            return
        self._ahead = {}
        self._is_looking_ahead = True
        yield
        self._is_looking_ahead = False
        self._ahead = self.distributed.all_reduce_sum(self._ahead, "counts of labels")

    def means_of(self, micro_batch: MicroBatch) -> LabelMeans:
        is_divided = self._means is not None and not self._is_looking_ahead
        return LabelMeans(partial(self._divisor, micro_batch) if is_divided else None)

    def end_micro_batch(self, means: LabelMeans, micro_batch: MicroBatch) -> bool:
        """Return whether it has taken as many means as expected."""
        if self._means is None:
            return True
        if self._is_looking_ahead and self._ahead is not None:
            add_to(self._ahead, {str(number): count * micro_batch.weight for number, count in enumerate(means.counts)})
        elif self._ahead is None:
            for _ in range(len(means.counts), self._means):  # The other ranks are waiting for these.
                self._sum_over_ranks(micro_batch.keys.new_zeros((), dtype=torch.float64))
        return len(means.counts) == self._means

    def _divisor(self, micro_batch: MicroBatch, number: int, count: Tensor) -> Tensor | None:
        if number >= (self._means or 0):
            return None
        total = self._sum_over_ranks(count * micro_batch.weight) if self._ahead is None else self._ahead[str(number)]
        return total * (len(micro_batch.keys) / micro_batch.global_batch_size)

    def _sum_over_ranks(self, count: Tensor) -> Tensor:
        return self.distributed.sum_over_ranks("the count of a mean over labels", None, count)
