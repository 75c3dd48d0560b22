"""Dividing each `Mean` in a loss by the count of the global batch, before the backward pass.

Without gradient accumulation, that takes one small all-reduce between the forward and the backward pass. With it,
the later micro-batches have not been counted yet, so all of them run through an extra forward pass first.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..batching.batch import Batch, MicroBatch
from ..distributed.context import DistributedContext
from ..errors import UsageError
from ..recipe import Recipe, all_phases, learning_functions
from ..state.buffers import preserve_buffers
from ..state.scopes import FunctionScope, scopes_under
from .label_means import GlobalLabelCounts
from .mean import Mean
from .micro_batch import MicroBatchContext
from .terms import Sums, add_to, add_up_shards, mean_parts_of, nonzero, sum_terms

UNEXPECTED_MEAN = (
    "The loss returned an anyrank.Mean, but did not during calibration, so the ranks have not agreed to count. "
    "Return it in every batch, with a count of 0 where nothing counts, and leave out --no-calibrate."
)


class GlobalCounts:
    """All ranks must agree on whether to count, which is what `context.has_means` says."""

    def __init__(
        self, forward: Callable[[Any, Tensor], Sums], context: MicroBatchContext, distributed: DistributedContext
    ) -> None:
        self.forward = forward
        self.context = context
        self.distributed = distributed
        self._sums: Sums | None = None  # The totals and the counts of the global batch.

    def count_ahead(self, batch: Batch, label_counts: GlobalLabelCounts) -> None:
        """Call this before each global batch. The same pass counts the labels of `F.cross_entropy`."""
        self._sums = None
        has_means = self.context.has_means and len(batch) > 1
        if not has_means and not label_counts.must_look_ahead(batch):
            return
        sums: Sums = {}
        with preserve_buffers(self.context.model), label_counts.looking_ahead():
            for micro_batch in batch:
                with self.context.running(micro_batch.with_copied_data()) as data:
                    add_to(sums, _sum_means(self.forward(data, micro_batch.keys), micro_batch))
        self._sums = self._all_reduce(sums) if has_means else None

    def share_of_means(self, terms: Sums, micro_batch: MicroBatch) -> Tensor | float:
        """Return what this micro-batch adds to the loss of the global batch through each `Mean`."""
        parts = mean_parts_of("loss", terms)
        if not self.context.has_means:
            if parts:
                raise UsageError(UNEXPECTED_MEAN)
            return 0.0

        sums = self._sums
        if sums is None:
            sums = self._all_reduce(_sum_means(terms, micro_batch))
        mean_parts_of("loss", sums)  # This raises, on every rank, if the ranks' Means do not match.

        share: Tensor | float = 0.0
        for total, count in parts:
            global_count = nonzero(sums[count])
            share = share + terms[total].sum() / global_count
            if terms[count].requires_grad:  # This is the second half of the quotient rule.
                share = share - sums[total] / global_count**2 * (terms[count] - terms[count].detach()).sum()
        return share * micro_batch.weight

    def _all_reduce(self, sums: Sums) -> Sums:
        return add_up_shards(self.distributed.all_reduce_sum(sums, "counts"))


def _sum_means(terms: Sums, micro_batch: MicroBatch) -> Sums:
    parts = {name: terms[name] for names in mean_parts_of("loss", terms) for name in names}
    return sum_terms(parts, micro_batch)


def loss_mentions_mean(recipe: Recipe) -> bool:
    """Whether the code of a loss names `anyrank.Mean`. This also finds one in a branch that the dry run misses."""
    losses = [function for phase in all_phases(recipe) for function in learning_functions(phase)]
    package = sys.modules["anyrank"]
    for scope in scopes_under({"losses": losses, "model": recipe.model}, recipe):
        if isinstance(scope, FunctionScope):
            for value in scope.read().values():
                if value is Mean or (value is package and "Mean" in scope.global_names):
                    return True
    return False
