"""The training step. `BackpropStep.train_step` is the heart of anyrank: see docs/concepts/the-loop.md."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..batching.batch import Batch, MicroBatch
from ..errors import UsageError
from ..invariance.gathered_loss import GatheredLoss
from ..invariance.global_count import GlobalCounts
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.splitting.splitter import Splitter
from ..invariance.terms import StepOutputs, Sums, per_sample_terms
from ..optim import make_optimizer
from ..options import Options
from ..progress import Scores
from ..recipe import CoupledLoss, Loss, Phase, Recipe, RecipeFunction
from ..state.optimizer_state import is_from_torch
from .base import StepCheck, TermsHook, TrainStep


class BackpropStep(TrainStep):
    """The usual step: forward, backward, gradient clipping and an optimizer step. It serves every precision."""

    def __init__(
        self,
        recipe: Recipe,
        phase: Phase,
        options: Options,
        splitter: Splitter,
    ) -> None:
        super().__init__(splitter)
        self.max_grad_norm = options.clip
        self.parameters = [parameter for parameter in recipe.model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise UsageError(f"{phase.name!r} has a loss, but no parameter needs a gradient.")

        assert phase.loss
        context = self.context
        if isinstance(phase.loss, CoupledLoss):
            self.function = phase.loss.embed
            self.loss: Loss = GatheredLoss(phase.loss, context, self.distributed)
        else:
            self.function = self.loss = phase.loss
        self.model_with_loss = ModelWithLoss(context, self.loss, keep_shapes=recipe.summarize is not None)
        with self.distributed.alone():
            optimizer = make_optimizer(recipe.model, self.parameters, phase, options)
        self.prepare(self.guard_update(optimizer, recipe, phase))
        self.global_counts = GlobalCounts(self.model_with_loss, context, self.distributed)

    def prepare(self, optimizer: Optimizer) -> None:
        self.distributed.configure_ddp(self.context.model, may_reuse_gradients=self.may_reuse_gradients(optimizer))
        # `prepare` wraps the model in DDP and in autocast, and gives the optimizer fp16's gradient scaler.
        # The DataLoader goes through `prepare` too, in batching/loader.py.
        self.prepared_model, self.optimizer = self.accelerator.prepare(self.model_with_loss, optimizer)
        if self.distributed.world_size > 1:
            self.prepared_model.register_forward_hook(
                lambda _model, _inputs, terms: self.distributed.collectives.watch_backward(terms["loss"])
            )

    def may_reuse_gradients(self, optimizer: Optimizer) -> bool:
        """A hand-written optimizer may keep a gradient for the next step, without copying it."""
        return is_from_torch(optimizer)

    def train_step(self, batch: Batch, reduce_and_check: StepCheck) -> Scores:
        accelerator = self.accelerator
        model = self.prepared_model
        outputs = StepOutputs(batch)
        self._look_ahead(batch)

        for micro_batch in batch:
            # Gradient accumulation: only the last micro-batch makes DDP all-reduce the gradients.
            with nullcontext() if micro_batch.sync_gradients else accelerator.no_sync(model):
                # The context gives each sample its own random numbers, and BatchNorm the statistics of all ranks.
                with self.context.running(micro_batch) as data:
                    # The wrapped model includes the loss. The keys are the samples' random seeds.
                    terms = model(data, micro_batch.keys)
                terms = self.splitter.sums_as_means(terms, micro_batch)

                # Ranks may hold unequal numbers of samples, so divide the sum by the size of the global batch.
                # A rank without a sample runs a padding sample with weight 0, so that it joins every all-reduce.
                loss = terms["loss"].sum() * (micro_batch.weight / micro_batch.global_batch_size)

                # An `anyrank.Mean`, such as a mean over tokens, is divided by its own count in the global batch.
                loss = loss + self.global_counts.share_of_means(terms, micro_batch)

                # This is `loss.backward()`, with the loss scaling that fp16 needs.
                accelerator.backward(loss)
            outputs.add(terms, micro_batch)

        # DDP has summed the gradients over the ranks. Clipping comes after that, so that it sees the whole batch's.
        gradients = gradients_of(self.parameters)
        average_over_copies(gradients, batch[0].copies)
        if self.max_grad_norm and gradients:
            accelerator.clip_grad_norm_(self.parameters, self.max_grad_norm)

        # Sum the logged terms over the ranks. If any rank has met a NaN, all stop before it reaches the weights.
        totals = reduce_and_check(outputs, gradients)

        # Every rank has the same gradient, so the same update keeps their weights equal.
        if self.can_step(gradients):
            self.optimizer.step()
        model.zero_grad()
        return totals

    def eval_step(self, batch: Batch, on_terms: TermsHook) -> Sums:
        outputs = StepOutputs(batch)
        for micro_batch, terms in self.splitter.evaluate(self.function, batch, self._terms_of):
            on_terms(micro_batch, terms)
            outputs.add(terms, micro_batch)
        return outputs.sums

    def _terms_of(self, batch: Batch) -> list[tuple[MicroBatch, Sums]]:
        batch = self.vary(batch)
        self._cache_embeddings(batch)
        results = []
        for micro_batch in batch:
            with self.context.running(micro_batch) as data:
                terms = self.model_with_loss(data, micro_batch.keys)
            terms = {name: value.detach() for name, value in terms.items()}
            results.append((micro_batch, self.splitter.sums_as_means(terms, micro_batch)))
        return results

    def can_step(self, gradients: list[Tensor]) -> bool:
        """There is no gradient if no sample of the batch has counted, and fp16's scaler refuses such a step."""
        return bool(gradients) or self.accelerator.scaler is None

    def skips_overflow(self) -> bool:
        scaler = self.accelerator.scaler
        return scaler is not None and scaler.get_scale() >= 1

    def lacks_gradients(self) -> bool:
        return all(parameter.grad is None for parameter in self.parameters)

    def _look_ahead(self, batch: Batch) -> None:
        """With gradient accumulation, some losses need to know of the later micro-batches from the first one on."""
        self._cache_embeddings(batch)
        self.global_counts.count_ahead(batch, self.splitter.label_counts)
        if self.distributed.world_size > 1 and batch[0].shard is None:
            self.model_with_loss.mark_zero_as_used()

    def _cache_embeddings(self, batch: Batch) -> None:
        """A loss that compares samples needs the embeddings of all micro-batches before the first backward pass."""
        if isinstance(self.loss, GatheredLoss):
            self.loss.cache_embeddings(batch)


class ModelWithLoss(nn.Module):
    """The model and its loss as one module.

    DDP prepares the all-reduce only in calls to its own `forward`. With the loss inside the wrapper, the loss may
    call any method of the model, any number of times.
    """

    def __init__(self, context: MicroBatchContext, loss: Loss, *, keep_shapes: bool) -> None:
        super().__init__()
        self.context = context
        self.model = context.model
        self.loss = RecipeFunction(loss)
        self.keep_shapes = keep_shapes
        # If none of a rank's samples count, its loss may be a constant. Adding this parameter to it gives DDP a
        # backward pass in which to join the all-reduce. No optimizer changes it.
        trainable = next(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self.zero = nn.Parameter(trainable.new_zeros(1))

    def forward(self, data: object, keys: Tensor) -> Sums:
        result = self.loss(self.model, data, keys=keys, **self.context.counters)
        terms = per_sample_terms(result, keys, keep_shapes=self.keep_shapes)
        if torch.is_grad_enabled() and not terms["loss"].requires_grad:
            terms["loss"] = terms["loss"] + self.zero.real
        return terms

    def mark_zero_as_used(self) -> None:
        """DDP waits for the GPU at the end of any step in which some parameter has got no gradient."""
        self.zero.backward(self.zero.detach())


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def average_over_copies(gradients: list[Tensor], copies: int) -> None:
    """If every rank has run the whole global batch, DDP has summed that many copies of its gradient."""
    if gradients and copies > 1:
        torch._foreach_div_(gradients, copies)
