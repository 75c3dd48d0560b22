"""The steps of --shards, which give the same bits on any number of processes. Compare them with `steps/backprop.py`.

Each global batch is cut into the same K shards, however many ranks there are. Each shard runs alone, and the shards'
gradients are added in one fixed order. That takes the place of DDP.
"""

import torch
from torch import nn
from torch.optim import Optimizer

from ...batching.batch import Batch, MicroBatch
from ...invariance.splitting.splitter import Splitter
from ...invariance.terms import StepOutputs, Sums, add_to, name_in_shard
from ...options import Options
from ...progress import Scores
from ...recipe import Phase, Recipe
from ..backprop import BackpropStep, gradients_of
from ..base import StepCheck, TermsHook
from ..local_rule import LocalRuleStep
from .context import ShardContext
from .tree_sum import TreeSum


class ShardedStep(BackpropStep):
    context: ShardContext

    def __init__(self, recipe: Recipe, phase: Phase, options: Options, splitter: Splitter) -> None:
        super().__init__(recipe, phase, options, splitter)
        assert options.shards
        self.tree_sum = TreeSum(options.shards, self.distributed)

    def forget_gradients(self) -> None:
        super().forget_gradients()
        self.tree_sum.clear()

    def prepare(self, optimizer: Optimizer) -> None:
        # With `evaluation_mode`, Accelerate wraps the model in autocast but not in DDP. It can still be trained.
        self.prepared_model = self.accelerator.prepare_model(self.model_with_loss, evaluation_mode=True)
        self.optimizer = self.accelerator.prepare(optimizer)

    def train_step(self, batch: Batch, reduce_and_check: StepCheck) -> Scores:
        accelerator = self.accelerator
        model = self.prepared_model
        buffers = self.context.buffers
        outputs = StepOutputs(batch)
        self._look_ahead(batch)

        for shard in batch:
            # The context seeds the generators for this shard, and puts the buffers back afterwards.
            with self.context.running(shard) as data:
                terms = model(data, shard.keys)
                loss = terms["loss"].sum() / shard.global_batch_size
                loss = loss + self.global_counts.share_of_means(terms, shard)
                accelerator.backward(loss)
            outputs.add(terms, shard)

            # Gradients must not accumulate in `.grad`, since the order of that sum would depend on the ranks.
            if not shard.is_padding:
                self.tree_sum.add(
                    named_gradients(self.parameters) | buffers.summands(self.context.changed_buffers, shard)
                )
            model.zero_grad()

        # Every rank gets the same sums, bit for bit, however many ranks there are.
        sums = self.tree_sum.total()
        buffers.combine(sums)
        set_gradients(self.parameters, sums)

        # From here on, this is the usual step.
        gradients = gradients_of(self.parameters)
        if self.max_grad_norm and gradients:
            accelerator.clip_grad_norm_(self.parameters, self.max_grad_norm)
        totals = reduce_and_check(outputs, gradients)
        if self.can_step(gradients):
            self.optimizer.step()
        model.zero_grad()
        return totals


def named_gradients(parameters: list[nn.Parameter]) -> Sums:
    """A sparse gradient is summed as a dense one, with a marker beside it."""
    gradients = {}
    for number, parameter in enumerate(parameters):
        if parameter.grad is not None:
            gradients[f"gradient {number}"] = parameter.grad.to_dense()
            if parameter.grad.is_sparse:
                gradients[f"sparse {number}"] = parameter.new_ones(1)
    return gradients


def set_gradients(parameters: list[nn.Parameter], sums: Sums) -> None:
    """A parameter that no shard has used keeps None, so that the optimizer skips it."""
    for number, parameter in enumerate(parameters):
        total = sums.pop(f"gradient {number}", None)
        if total is None:
            continue
        if f"sparse {number}" in sums:
            parameter.grad = total.to_sparse(sparse_dim=1)
        else:
            # The order in which a norm adds depends on the layout in memory, so that is always the parameter's.
            parameter.grad = torch.empty_like(parameter).copy_(total)


class ShardedRuleStep(LocalRuleStep):
    """A local rule's statistics are added in the same fixed order as gradients."""

    context: ShardContext

    def __init__(self, recipe: Recipe, phase: Phase, options: Options, splitter: Splitter) -> None:
        super().__init__(recipe, phase, options, splitter)
        assert options.shards
        self.tree_sum = TreeSum(options.shards, self.distributed)

    def forget_gradients(self) -> None:
        super().forget_gradients()
        self.tree_sum.clear()

    def global_statistics(self, outputs: StepOutputs) -> Sums:
        buffers = self.context.buffers
        for shard in outputs.batch:
            statistics = self._run_shard(shard, outputs.sums)
            if not shard.is_padding:
                self.tree_sum.add(_copies(statistics) | buffers.summands(self.context.changed_buffers, shard))
        sums = self.tree_sum.total()
        buffers.combine(sums)
        return _copies(sums)

    def eval_step(self, batch: Batch, on_terms: TermsHook) -> Sums:
        losses: Sums = {}
        for shard in batch:
            self._run_shard(shard, losses)
        return losses

    def _run_shard(self, shard: MicroBatch, losses: Sums) -> Sums:
        """Add the shard's loss to `losses`, and return its other statistics."""
        statistics = dict(self.statistics_of(shard))
        if "loss" in statistics:
            add_to(losses, {name_in_shard("loss", shard): statistics.pop("loss").double()})
        return statistics


def _copies(tensors: Sums) -> Sums:
    """Give the names one order and the tensors one layout, whichever way they have come."""
    return {name: tensors[name].to_dense().clone(memory_format=torch.contiguous_format) for name in sorted(tensors)}
