"""Hebbian learning for chosen layers of any network."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError
from .rules import HebbianRule

Terms = Mapping[str, Tensor]


class Layerwise:
    """A rule for each of some `nn.Linear` and `nn.Conv2d` layers, by their names in `model.named_modules()`.

    `statistics` and `change` are the two halves of an `anyrank.LocalRule`. All layers learn at the same time, each
    from its own input. In a convolution, every patch is a sample. Biases are not changed.
    """

    def __init__(self, rules: Mapping[str, HebbianRule]) -> None:
        if not rules:
            raise ModelError("Name at least one layer, with its rule.")
        self.rules = dict(rules)

    def statistics(self, model: nn.Module, batch: Any) -> Terms:
        """Return the rules' sums over `batch`, or over its first item. The model runs only as far as needed."""
        images = _images_of(batch)
        sums: dict[str, Any] = {"loss": 0}

        def add_layer(name: str, weight: Tensor, inputs: Tensor) -> None:
            sums[name], distances = self.rules[name].statistics(weight, inputs)
            sums[f"{name}/samples"] = inputs.new_full((), len(inputs))
            sums["loss"] += distances.mean() * len(images) / len(self.rules)

        self._visit_layers(model, images, add_layer)
        return sums

    def change(self, model: nn.Module, sums: Terms, _samples: int) -> Terms:
        """Return the change of each weight, by its parameter name, from the `sums` over a whole batch."""
        changes = {}
        for name, layer in self._layers(model).items():
            direction = self.rules[name].direction(sums[name], layer.weight.flatten(1), sums[f"{name}/samples"])
            parameter_name = f"{name}.weight".lstrip(".")  # The name is empty if the layer is the model itself.
            changes[parameter_name] = direction.to_dense().view(layer.weight.shape)
        return changes

    def converged(self, model: nn.Module) -> Terms:
        """Return each layer's fraction of converged units, by the layer's name."""
        fractions = {}
        for name, layer in self._layers(model).items():
            fractions[name] = self.rules[name].converged(layer.weight.flatten(1))
        return fractions

    def wins(self, model: nn.Module, batch: Any) -> Terms:
        """Return, by the layer's name, the share of each sample's patches that each unit wins: (batch, units)."""
        images = _images_of(batch)
        shares = {}

        def add_layer(name: str, weight: Tensor, inputs: Tensor) -> None:
            shares[name] = self.rules[name].wins(weight, inputs.unflatten(0, (len(images), -1)))

        self._visit_layers(model, images, add_layer)
        return {name: shares[name] for name in self.rules}

    def _visit_layers(self, model: nn.Module, images: Tensor, visit: Callable[[str, Tensor, Tensor], None]) -> None:
        """Run the model, and call `visit(name, weight, inputs)` for each layer, with both tensors as matrices."""
        waiting = set(self.rules)

        def pre_hook(name: str, layer: Any, args: tuple[Tensor, ...]) -> None:
            if name in waiting:  # A layer that is called several times learns only from its first call.
                with torch.no_grad():
                    visit(name, layer.weight.flatten(1), _input_rows(layer, args[0]))
                waiting.remove(name)
            if not waiting:
                raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for name, layer in self._layers(model).items():
                handle = layer.register_forward_pre_hook(partial(pre_hook, name))
                hooks.enter_context(handle)  # This removes the hook when the block ends.
            model(images)
        if waiting:
            raise ModelError(f"The model's forward never calls {min(waiting)!r}, so that layer cannot learn.")

    def _layers(self, model: nn.Module) -> dict[str, Any]:
        """Return the layers that have a rule, by their names."""
        usable = {name: layer for name, layer in model.named_modules() if _is_supported(layer)}
        unknown = self.rules.keys() - usable.keys()
        if unknown:
            raise ModelError(f"{min(unknown)!r} is no Linear or ungrouped Conv2d. Those are: {', '.join(usable)}.")
        return {name: usable[name] for name in self.rules}


class _StopForward(Exception):
    """Raised by a hook to skip the rest of the forward pass."""


def _images_of(batch: Any) -> Tensor:
    return batch[0] if isinstance(batch, tuple | list) else batch


def _is_supported(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def _input_rows(layer: Any, inputs: Tensor) -> Tensor:
    """Return the rows that the layer's flattened weight multiplies. For a convolution, each row is one patch."""
    if isinstance(layer, nn.Linear):
        return inputs.flatten(0, -2)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = F.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    for axis, kernel_size, stride, dilation in zip(
        (2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        span = dilation * (kernel_size - 1) + 1
        patches = patches.unfold(axis, span, stride)[..., ::dilation]
    patches = patches.permute(0, 2, 3, 1, 4, 5)  # The axes are now (batch, y, x, channel, kernel y, kernel x).
    return patches.reshape(-1, layer.weight[0].numel())
