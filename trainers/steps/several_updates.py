"""Several optimizer steps in turn on each batch, as a GAN takes them.

Each update is an ordinary `BackpropStep`, with a DDP wrapper of its own around only the parameters that it trains.
So the discriminator's update neither computes nor all-reduces the generator's gradients. But two wrappers cannot watch
one parameter, so if the updates have any in common, they all share a single wrapper. With --shards there is no DDP,
and each update is a `ShardedStep`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from ..batching.batch import Batch, MicroBatch
from ..batching.rng import fold_in, make_key
from ..errors import UsageError
from ..invariance.splitting.splitter import Splitter
from ..invariance.terms import Sums
from ..options import Options
from ..patches import replacing
from ..progress import Scores
from ..recipe import Phase, Recipe, single_updates, term_name
from ..state.scopes import scopes_under
from ..state.snapshot import Snapshot
from ..state.step_start import StepStart
from .backprop import BackpropStep
from .base import BeginAttempt, StepCheck, TermsHook, TrainStep
from .shards.context import ShardContext
from .shards.steps import ShardedStep

Value = TypeVar("Value")


class SeveralUpdatesStep(TrainStep):
    def __init__(
        self,
        recipe: Recipe,
        phase: Phase,
        options: Options,
        splitter: Splitter,
    ) -> None:
        super().__init__(splitter)
        self.trainable = [parameter for parameter in recipe.model.parameters() if parameter.requires_grad]
        self.periods = [update.every for update in phase.updates]
        self.specs = single_updates(phase)

        parameter_sets = [parameters_of(update, recipe.model) & set(self.trainable) for update in self.specs]
        all_trained: set[nn.Parameter] = set().union(*parameter_sets)
        is_overlapping = len(all_trained) < sum(map(len, parameter_sets))

        self.steps: list[BackpropStep] = []
        for update, parameters in zip(self.specs, parameter_sets, strict=True):
            wrapped = all_trained if is_overlapping else parameters
            wrapper_owner = self.steps[0] if is_overlapping and self.steps else None
            with training_only(parameters, among=self.trainable):
                if isinstance(self.context, ShardContext):
                    step: BackpropStep = ShardedStep(recipe, update, options, splitter)
                else:
                    step = UpdateStep(recipe, update, options, splitter, wrapped, wrapper_owner)
            step.vary = partial(self._for_update, len(self.steps))
            self.steps.append(step)
        self._current = self.steps[0]
        self._augment_start = StepStart(partial(scopes_under, {"augment": recipe.augment}, recipe))
        self._done: dict[int, Scores] = {}  # The terms of those of this step's updates that are done.
        self._augmented: tuple[Batch, Batch] | None = None  # This step's micro-batches, before and after `augment`.

    @property
    def optimizers(self) -> list[Optimizer]:
        return [step.optimizer for step in self.steps]

    def learn_from(self, batch: Batch, reduce_and_check: StepCheck, begin_attempt: BeginAttempt) -> Scores:
        """Each update decides for itself how the batch is split. If one runs out of memory, those before it stand."""
        if self.context.augment and not self.is_half_taken:
            self._augment_start.save()
        for number, (update, step) in enumerate(zip(self.specs, self.steps, strict=True)):
            if self.context.phase_step % self.periods[number] or number in self._done:
                continue
            self._select(step)
            same_buffers = self.context.same_buffers_for_each_micro_batch() if len(batch) > 1 else nullcontext()
            augment = self.context.augment
            if augment and self.is_half_taken:
                augment = partial(self._augment_as_at_first, augment)  # type: ignore[assignment]
            same_augment = replacing(self.context, "augment", augment)
            with training_only(set(step.parameters), among=self.trainable), same_buffers, same_augment:
                sums = step.learn_from(batch, reduce_and_check, begin_attempt)
            self._done[number] = _named_after(update, sums)
            self.is_half_taken = True

        totals = {name: value for sums in self._done.values() for name, value in sums.items()}
        self._done = {}
        self.is_half_taken = False
        return totals

    def train_step(self, batch: Batch, reduce_and_check: StepCheck) -> Scores:
        return self.learn_from(batch, reduce_and_check, lambda _function: None)

    def forget_gradients(self) -> None:
        self._current.forget_gradients()

    def eval_step(self, batch: Batch, on_terms: TermsHook) -> Sums:
        totals: Sums = {}
        for update, step in zip(self.specs, self.steps, strict=True):

            def show_terms(micro_batch: MicroBatch, terms: Sums, update: Phase = update) -> None:
                on_terms(micro_batch, _named_after(update, terms))

            # A gradient penalty needs autograd. With all parameters frozen, any other loss builds no graph.
            self._select(step)
            with training_only(set(), among=self.trainable), torch.enable_grad():
                sums = step.eval_step(batch, show_terms)
            totals |= _named_after(update, sums)
        return totals

    def skips_overflow(self) -> bool:
        return self._current.skips_overflow()

    def lacks_gradients(self) -> bool:
        return self._current.lacks_gradients()

    def state_dict(self, warn: Callable[[str], None]) -> dict[str, Any]:
        states = [step.state_dict(warn) for step in self.steps]
        return {"updates": {update.name: state for update, state in zip(self.specs, states, strict=True)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for update, step in zip(self.specs, self.steps, strict=True):
            step.load_state_dict(state["updates"][update.name])

    def _select(self, step: BackpropStep) -> None:
        """Call this before a step runs."""
        self._current = step
        if isinstance(step, UpdateStep):
            step.model_with_loss.loss = step.own_loss
        # In fp16, `clip_grad_norm_` unscales the gradients once for each optimizer that Accelerate knows of.
        self.accelerator._optimizers = [step.optimizer]

    def _for_update(self, number: int, batch: Batch) -> Batch:
        """All updates see the same augmented samples."""
        if not self._augmented or self._augmented[0] is not batch:
            self._augmented = (batch, [self.context.augmented(micro_batch) for micro_batch in batch])
        return self._with_own_noise(self._augmented[1], number)

    def _augment_as_at_first(self, augment: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The batch is cut anew in mid-step. An update may have changed how strongly to augment, as ADA does."""
        present = Snapshot(self._augment_start.find_scopes(), without=self.trainable)
        self._augment_start.restore()
        try:
            return augment(*args, **kwargs)
        finally:
            present.restore()

    def _with_own_noise(self, batch: Batch, number: int) -> Batch:
        """Give an update other random numbers than those before it. A draw for a whole batch is made once."""
        own = []
        for micro_batch in batch:
            # One seed would repeat in every micro-batch whatever noise is not drawn from the keys.
            needs_own_seed = micro_batch.shard is not None or self.context.rng_mode.has_fused_dropout
            seed = micro_batch.seed if needs_own_seed else batch[0].seed
            keys = fold_in(micro_batch.keys, make_key("update", number)) if number else micro_batch.keys
            own.append(micro_batch._replace(keys=keys, seed=make_key(seed, "update", number), rng_state=None))
        return own


class UpdateStep(BackpropStep):
    """DDP watches the parameters in `wrapped`. With a `wrapper_owner`, this step uses the DDP wrapper of that one."""

    def __init__(
        self,
        recipe: Recipe,
        update: Phase,
        options: Options,
        splitter: Splitter,
        wrapped: set[nn.Parameter],
        wrapper_owner: BackpropStep | None,
    ) -> None:
        self.wrapped = wrapped
        self.wrapper_owner = wrapper_owner
        super().__init__(recipe, update, options, splitter)

    def may_reuse_gradients(self, optimizer: Optimizer) -> bool:
        return False  # The wrapper may serve other optimizers too.

    def prepare(self, optimizer: Optimizer) -> None:
        self.own_loss = self.model_with_loss.loss
        if self.wrapper_owner is None:
            with training_only(self.wrapped, among=self.wrapped):
                super().prepare(optimizer)
        else:
            self.model_with_loss = self.wrapper_owner.model_with_loss
            self.prepared_model = self.wrapper_owner.prepared_model
            self.optimizer = self.accelerator.prepare(optimizer)


@contextmanager
def training_only(parameters: set[nn.Parameter], among: Collection[nn.Parameter]) -> Iterator[None]:
    before = [(parameter, parameter.requires_grad) for parameter in among]
    for parameter in among:
        parameter.requires_grad_(parameter in parameters)
    try:
        yield
    finally:
        for parameter, requires_grad in before:
            parameter.requires_grad_(requires_grad)


def parameters_of(update: Phase, model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that an update asks to train."""
    if update.parameters:
        parameters = set(update.parameters(model))
    elif isinstance(update.optimizer, Optimizer):
        parameters = {parameter for group in update.optimizer.param_groups for parameter in group["params"]}
    else:
        parameters = set(model.parameters())
    if parameters - set(model.parameters()):
        raise UsageError(
            f"The update {update.name!r} trains parameters that are not the model's, and would be neither synced nor "
            "saved. Put every module that learns into the model, for example with nn.ModuleDict."
        )
    return parameters


def _named_after(update: Phase, terms: Mapping[str, Value]) -> dict[str, Value]:
    """A term whose name begins with an underscore is not logged, and stays so."""
    return {name if name.startswith("_") else term_name(update, name): value for name, value in terms.items()}
