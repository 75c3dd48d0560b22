"""Telling the ledger which of its tensors are weights, gradients and the optimizer's state, and of which layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from anyrank.trainers.hooks import Hook
from anyrank.trainers.trainer import Trainer

from .hollow import keep_unchanged, tensors_among
from .ledger import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, WEIGHTS, Ledger


class LabelState(Hook):
    """Tells the ledger which tensors have become DDP's gradients and the optimizer's state."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.layers = {each: name for name, each in _by_layer(ledger.model)}

    def heartbeat(self) -> None:
        """This comes between the backward pass and the optimizer's step."""
        self.ledger.label((each.grad for each in self.ledger.model.parameters() if each.grad is not None), GRADIENTS)

    def after_step(self, trainer: Trainer, totals: Any, samples: int) -> None:
        for optimizer in trainer.phase.step.optimizers:
            for parameter, state in optimizer.state.items():
                if isinstance(state, dict):
                    self.ledger.label(tensors_among(list(state.values())), OPTIMIZER_STATE, self.layers.get(parameter))


def _by_layer(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield name.rpartition(".")[0], tensor


@contextmanager
def labelling_weights_and_gradients(model: nn.Module, ledger: Ledger) -> Iterator[None]:
    def label_gradient(layer: str, parameter: Tensor) -> None:
        ledger.label(tensors_among([parameter.grad]), GRADIENTS, layer)

    with ExitStack() as hooks:
        for layer, tensor in _by_layer(model):
            ledger.label([tensor], WEIGHTS, layer)
            if isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
                keep_unchanged(tensor)
                if tensor.requires_grad:
                    hooks.enter_context(tensor.register_post_accumulate_grad_hook(partial(label_gradient, layer)))
        yield
    for layer, tensor in _by_layer(model):  # Lazy layers have got their weights in the meantime.
        ledger.label([tensor], WEIGHTS, layer)


@contextmanager
def making(part: str, ledger: Ledger) -> Iterator[None]:
    """The tensors that are made inside this context belong to that part."""
    ledger.part = part
    yield
    ledger.part = ACTIVATIONS
