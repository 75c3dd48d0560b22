"""What every kind of step offers to the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..batching.loader import Batch, MicroBatch
from ..distributed.context import DistributedContext
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.terms import StepOutputs, Sums
from ..progress import Scores
from ..state.optimizer_state import load_optimizer_state, optimizer_state

# Takes this rank's outputs and the gradients, and returns the sum of each term over all ranks.
# If the loss or the gradient is not finite, it raises on every rank.
StepCheck = Callable[[StepOutputs, Sequence[Tensor]], Scores]
# Is shown the per-sample terms of each micro-batch during evaluation.
TermsHook = Callable[[MicroBatch, Sums], object]


class TrainStep(ABC):
    """How one phase learns from a global batch: by backpropagation, by a local rule, or in several updates."""

    optimizer: Optimizer

    def __init__(self, distributed: DistributedContext, context: MicroBatchContext) -> None:
        self.distributed = distributed
        self.accelerator = distributed.accelerator
        self.context = context

    @property
    def optimizers(self) -> list[Optimizer]:
        """One for each of the phase's updates."""
        return [self.optimizer]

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
