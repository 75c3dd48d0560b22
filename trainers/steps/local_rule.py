"""A step that learns without gradients."""

import torch

from ..batching.batch import Batch, MicroBatch
from ..errors import UsageError
from ..invariance.splitting.splitter import Splitter
from ..invariance.terms import StepOutputs, Sums, add_to
from ..optim import make_optimizer
from ..options import Options
from ..progress import Scores
from ..recipe import Phase, Recipe, RecipeFunction
from .base import StepCheck, TermsHook, TrainStep


class LocalRuleStep(TrainStep):
    """A step of a rule without gradients, such as a Hebbian one.

    There is no gradient to all-reduce or to scale, so `accelerator.prepare` has nothing to do here.
    """

    has_backward = False

    def __init__(
        self,
        recipe: Recipe,
        phase: Phase,
        options: Options,
        splitter: Splitter,
    ) -> None:
        super().__init__(splitter)
        assert phase.rule
        self.model = recipe.model
        self.function = phase.rule.statistics
        self.statistics = RecipeFunction(phase.rule.statistics)
        self.change = RecipeFunction(phase.rule.change)
        self.parameters = dict(self.model.named_parameters())
        self.has_custom_optimizer = phase.optimizer is not None
        optimizer = make_optimizer(self.model, list(self.parameters.values()), phase, options)
        self.optimizer = self.guard_update(optimizer, recipe, phase)

    @torch.no_grad()
    def train_step(self, batch: Batch, reduce_and_check: StepCheck) -> Scores:
        outputs = StepOutputs(batch)
        statistics = self.global_statistics(outputs)
        changes = self.change(self.model, statistics, batch[0].global_batch_size, **self.context.counters)
        unknown = changes.keys() - self.parameters.keys()
        if unknown:
            raise UsageError(f"The rule changes {min(unknown)!r}, but the model has {', '.join(self.parameters)}.")

        totals = reduce_and_check(outputs, list(changes.values()))

        if self.has_custom_optimizer:
            for name, change in changes.items():
                self.parameters[name].grad = -change
            self.optimizer.step()
            self.model.zero_grad()
        else:
            for name, change in changes.items():
                self.parameters[name].add_(change, alpha=self.optimizer.param_groups[0]["lr"])
        return totals

    def eval_step(self, batch: Batch, on_terms: TermsHook) -> Sums:
        statistics = self.splitter.evaluate(self.function, batch, self._sum_statistics)
        return {"loss": statistics["loss"].double()} if "loss" in statistics else {}

    def global_statistics(self, outputs: StepOutputs) -> Sums:
        """Return the statistics of the global batch. This rank's loss goes into `outputs` instead."""
        statistics = self._sum_statistics(outputs.batch)
        if "loss" in statistics:
            outputs.sums["loss"] = statistics.pop("loss").double()

        # Sum the raw statistics over the ranks first. Normalizing them on each rank would depend on the split.
        return self.distributed.all_reduce_sum(statistics, "rule's statistics")

    def statistics_of(self, micro_batch: MicroBatch) -> Sums:
        with self.context.running(micro_batch) as data:
            statistics = self.statistics(self.model, data, keys=micro_batch.keys, **self.context.counters)
        if micro_batch.is_padding:
            return {name: torch.zeros_like(value) for name, value in statistics.items()}
        return statistics

    def _sum_statistics(self, batch: Batch) -> Sums:
        totals: Sums = {}
        for micro_batch in batch:
            add_to(totals, self.statistics_of(micro_batch))
        return totals
