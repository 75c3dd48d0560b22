"""The weights that a run keeps: the last ones, their moving average, and the best so far."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from .callbacks.ema import ExponentialMovingAverage
from .recipe import Recipe
from .state.checksums import checksums
from .state.state_dicts import copy_weights, frozen_checksum, load_saved_state, savable_state_dict, weights_sha256


def frozen_base_checksums(model: nn.Module) -> dict[str, int]:
    """For a model with an adapter, such as LoRA, return a checksum of each frozen weight as the recipe built it.

    Such a recipe loads its base model from elsewhere, so a checkpoint need not hold those weights.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses_peft = any(hasattr(module, "peft_config") for module in model.modules())
    has_lora = any("lora" in name.lower() for name, parameter in parameters.items() if parameter.requires_grad)
    if not uses_peft and not has_lora:
        return {}
    return {name: frozen_checksum(parameter) for name, parameter in parameters.items() if not parameter.requires_grad}


class KeptWeights:
    def __init__(
        self, recipe: Recipe, ema_decay: float | None, trained: Collection[nn.Parameter], warn: Callable[[str], None]
    ) -> None:
        self.model = recipe.model
        self.ema = ExponentialMovingAverage(self.model, ema_decay, trained) if ema_decay else None
        self.frozen_base = recipe._frozen_base
        self._seen_as_built: dict[str, int] = {}  # A checksum on the device, for each weight of the base that was so.
        self.warn = warn
        self.best: dict[str, Tensor] | None = None

    def using_validated(self) -> AbstractContextManager[None]:
        """Give the model the weights that are validated, which with --ema are the averaged ones."""
        return self.ema.applied() if self.ema else nullcontext()

    @contextmanager
    def using_best(self) -> Iterator[None]:
        if not self.best:
            with self.using_validated():
                yield
            return
        last = copy_weights({name: value for name, value in self.model.state_dict().items() if name in self.best})
        load_saved_state(self.model, self.best)
        try:
            yield
        finally:
            load_saved_state(self.model, last)

    def keep_as_best(self) -> None:
        self.best = None  # Its memory can then hold the new copy.
        self.best = self._copy_of_validated()

    def sha256(self) -> str:
        """Hash the last weights, as model.safetensors would hold them."""
        return weights_sha256(self._model_state())

    def state_dict(self) -> dict[str, Any]:
        state = {"model": self._model_state(), "best": self.best, "frozen": dict(self.frozen_base)}
        if self.ema:
            state["ema"] = self._copy_of_validated()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The model has its last weights already."""
        self.best = state["best"]
        if self.ema:
            with self.ema.applied():
                load_saved_state(self.model, state["ema"])
                self.ema.copy_from_model()

    def _copy_of_validated(self) -> dict[str, Tensor]:
        with self.using_validated():
            return copy_weights(self._model_state())

    def _model_state(self) -> dict[str, Any]:
        """Leave out the weights of the frozen base that are still as they were built."""
        state = savable_state_dict(self.model, self.warn)
        base = {name: state[name] for name in self.frozen_base if name in state}
        for name, current in checksums(base).items():
            if self._seen_as_built.get(name) == current or frozen_checksum(base[name]) == self.frozen_base[name]:
                self._seen_as_built[name] = current
                del state[name]
        return state
