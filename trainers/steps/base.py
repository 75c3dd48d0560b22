"""What every kind of step offers to the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..batching.batch import Batch, MicroBatch
from ..invariance.splitting.splitter import PlanChanged, Splitter
from ..invariance.terms import StepOutputs, Sums
from ..progress import Scores
from ..recipe import Phase, Recipe
from ..state.optimizer_state import load_optimizer_state, optimizer_state
from .update import Update, update_of

# Takes this rank's outputs and the gradients, and returns the sum of each term over all ranks.
# If the loss or the gradient is not finite, it raises on every rank.
StepCheck = Callable[[StepOutputs, Sequence[Tensor]], Scores]
# Is told which of the recipe's functions is about to learn.
BeginAttempt = Callable[[Callable[..., Any]], None]
# Is shown the per-sample terms of each micro-batch during evaluation.
TermsHook = Callable[[MicroBatch, Sums], object]


class TrainStep(ABC):
    """How one phase learns from a global batch: by backpropagation, by a local rule, or in several updates."""

    optimizer: Optimizer
    function: Callable[..., Any]  # The recipe's function that it runs on the samples.
    has_backward = True
    is_half_taken = False  # Whether some of this step's updates are done, and others are not.

    def __init__(self, splitter: Splitter) -> None:
        self.splitter = splitter
        self.distributed = splitter.distributed
        self.accelerator = splitter.distributed.accelerator
        self.context = splitter.context
        self.vary: Callable[[Batch], Batch] = lambda batch: batch  # One of several updates gets noise of its own.

    @property
    def optimizers(self) -> list[Optimizer]:
        """One for each of the phase's updates."""
        return [self.optimizer]

    @property
    def updates(self) -> list[Update]:
        return list(filter(None, map(update_of, self.optimizers)))

    def guard_update(self, optimizer: Optimizer, recipe: Recipe, phase: Phase) -> Optimizer:
        """Call this before `accelerator.prepare`. A recipe's own optimizer may have served an earlier phase."""
        if not update_of(optimizer):
            is_in_reach = phase.optimizer is not None and bool(recipe.callbacks)  # A callback may read its state.
            update = Update(optimizer, self.distributed, may_divide_unasked=not is_in_reach)
            if optimizer is phase.optimizer:
                self.splitter.cleanup.callback(update.remove)
        return optimizer

    def learn_from(self, batch: Batch, reduce_and_check: StepCheck, begin_attempt: BeginAttempt) -> Scores:
        """Take one step, on this rank's samples or on the whole global batch, whichever is exact."""
        while True:
            begin_attempt(self.function)  # If memory runs out, the step can start again from here.
            with suppress(PlanChanged), self.splitter.training(self.function, batch) as micro_batches:
                return self.train_step(self.vary(micro_batches), reduce_and_check)
            self.forget_gradients()

    def forget_gradients(self) -> None:
        """The step is going to start again."""
        self.context.model.zero_grad()
        scaler = self.accelerator.scaler
        if scaler:
            scaler.scale(torch.zeros((), device=self.distributed.device))  # It has no scale until it is first used.
            scaler.update(scaler.get_scale())  # This makes it forget that it has unscaled the gradients.

    @abstractmethod
    def train_step(self, batch: Batch, reduce_and_check: StepCheck) -> Scores:
        """Update the weights from one global batch, and return the sum of each term over all its samples."""

    @abstractmethod
    def eval_step(self, batch: Batch, on_terms: TermsHook) -> Sums:
        """Return the sum of each term over this rank's samples, without learning."""

    def skips_overflow(self) -> bool:
        """Whether the optimizer skips a gradient that is not finite, as fp16 does while it finds its loss scale."""
        return False

    def lacks_gradients(self) -> bool:
        """Whether the step should have computed gradients, but no parameter has one."""
        return False

    def state_dict(self, warn: Callable[[str], None]) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return optimizer_state(self.optimizer, warn) | {"scaler": scaler.state_dict() if scaler else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, state)
        if self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state["scaler"])
