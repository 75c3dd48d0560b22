"""Hebbian learning for chosen layers of any network."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from .errors import ModelError
from .rules import HebbianRule, OjaRule
from .winners import has_collapsed, summarize_wins

Terms = Mapping[str, Tensor]

NORMALIZATIONS = (_NormBase, nn.GroupNorm, nn.LayerNorm)  # The first is the base of BatchNorm and InstanceNorm.
MIN_CENTERED_FEATURES = 64  # Fewer inputs of a linear layer are rather coordinates, whose mean has a meaning.
PLAIN_PATCH = 1e-4
OFFSET_SHARE = 0.1  # An input is centered if its mean holds more than this share of its energy.


class Layerwise:
    """A rule for each of some `nn.Linear` and `nn.Conv2d` layers, by their names in `model.named_modules()`.

    `statistics` and `change` are the two halves of an `anyrank.LocalRule`. All layers learn at the same time, each
    from its own input. In a convolution, every patch is a sample. Biases are not changed.

    Pixels and the outputs of a ReLU all point in much the same direction, so the first unit to find it would win them
    all. With `center`, units that compete therefore learn from centered inputs, unless those come straight from a
    normalization layer. From such inputs, the units that have not learned yet get a turn of their own too.
    """

    def __init__(self, rules: Mapping[str, HebbianRule], *, center: bool = True) -> None:
        if not rules:
            raise ModelError("Name at least one layer, with its rule.")
        self.rules = dict(rules)
        self.center = center

    def statistics(self, model: nn.Module, batch: Any) -> Terms:
        """Return the rules' sums over `batch`, or over its first item. The model runs only as far as needed."""
        images = _images_of(batch)
        sums: dict[str, Any] = {"loss": 0}

        def add_layer(name: str, weight: Tensor, inputs: Tensor, is_centered: Tensor | None) -> None:
            sums[name], distances = self.rules[name].statistics(weight, inputs)
            further = None if is_centered is None else self.rules[name].catch_up(weight, inputs * is_centered)
            if further is not None:
                sums[name] = further + sums[name]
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

        def add_layer(name: str, weight: Tensor, inputs: Tensor, _is_centered: Tensor | None) -> None:
            shares[name] = self.rules[name].wins(weight, inputs.unflatten(0, (len(images), -1)))

        self._visit_layers(model, images, add_layer)
        return {name: shares[name] for name in self.rules}

    def summarize(self, shares: Terms) -> Terms:
        """Return each layer's `winning` and `top_share`, from the mean of `wins` over some samples."""
        scores: dict[str, Tensor] = {}
        for name in self.rules:
            scores |= summarize_wins(shares[name], _suffix(name))
        return scores

    def diagnose(self, model: nn.Module, row: Mapping[str, Any], samples: int) -> str | None:
        """Name the first layer in which a few units win all of the `samples` that gave a `row` of metrics."""
        for name, layer in self._layers(model).items():
            winning = f"val/winning{_suffix(name)}"
            top_share = f"val/top_share{_suffix(name)}"
            if winning not in row or not self._competes(name):
                continue
            units = len(layer.weight)
            if has_collapsed(round(row[winning] * units), row[top_share], units, samples, classes=units):
                return (
                    f"The Hebbian layer {name!r} has collapsed: a few units win nearly every input (see {winning} and "
                    f"{top_share}), so later layers have little to learn from. Put a BatchNorm without affine terms "
                    "before it, or lower its rule's `rate` or `delta`."
                )
        return None

    def centers(self, name: str) -> bool:
        """Return whether a layer's inputs are centered where they need it."""
        return self.center and self._competes(name)

    def _competes(self, name: str) -> bool:
        """Under Oja's rule, all units are meant to become alike."""
        return not isinstance(self.rules[name], OjaRule)

    def _visit_layers(self, model: nn.Module, images: Tensor, visit: Callable[..., None]) -> None:
        """Run the model, and call `visit(name, weight, inputs, is_centered)` for each layer.

        The tensors are matrices. The last has one column, or is None for a layer whose inputs are never centered.
        """
        waiting = set(self.rules)
        normalized: list[tuple[Tensor, int]] = []  # The last normalization's output, and its version.

        def pre_hook(name: str, layer: Any, args: tuple[Tensor, ...]) -> None:
            if name in waiting:  # A layer that is called several times learns only from its first call.
                # An in-place ReLU returns the same tensor, but raises its version.
                is_normalized = any(args[0] is output and output._version == version for output, version in normalized)
                has_few_inputs = isinstance(layer, nn.Linear) and layer.in_features < MIN_CENTERED_FEATURES
                with torch.no_grad():
                    if self.centers(name) and not (is_normalized or has_few_inputs):
                        visit(name, layer.weight.flatten(1), *_centered_rows(layer, args[0]))
                    else:
                        visit(name, layer.weight.flatten(1), _input_rows(layer, args[0]), None)
                waiting.remove(name)
            if not waiting:
                raise _StopForward

        def note_normalized(_module: nn.Module, _args: Any, output: Tensor) -> None:
            normalized[:] = [(output, output._version)]

        with ExitStack() as hooks, suppress(_StopForward):
            for name, layer in self._layers(model).items():
                handle = layer.register_forward_pre_hook(partial(pre_hook, name))
                hooks.enter_context(handle)  # This removes the hook when the block ends.
            for module in model.modules():
                if self.center and isinstance(module, NORMALIZATIONS):
                    hooks.enter_context(module.register_forward_hook(note_normalized))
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


def _suffix(name: str) -> str:
    return f"_{name}" if name else ""


def _centered_rows(layer: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_input_rows`, without each sample's mean of each channel, and then without the mean of each row.

    Also return which rows were centered. No mean reaches beyond its sample, so a batch may be split in any way.
    """
    axes = (2, 3) if isinstance(layer, nn.Conv2d) else tuple(range(1, inputs.dim()))
    if isinstance(layer, nn.Conv2d) and inputs.shape[2] * inputs.shape[3] == 1:
        axes = (1, 2, 3)  # A single position would be its own mean.
    means = inputs.mean(axes, keepdim=True)
    has_offset = means.square().flatten(1).mean(1) > OFFSET_SHARE * inputs.square().flatten(1).mean(1)

    rows = _input_rows(layer, inputs - means * has_offset.view(-1, *[1] * (inputs.dim() - 1)))
    is_centered = has_offset[:, None].expand(-1, len(rows) // len(inputs)).reshape(-1, 1)
    if rows.shape[1] > 1:
        row_means = rows.mean(1, keepdim=True) * is_centered
        rows = rows - row_means
        # Nothing but rounding is left of a plain patch, and rounding must not choose its winner.
        rows *= torch.linalg.vector_norm(rows, dim=1, keepdim=True) > PLAIN_PATCH * row_means.abs()
    return rows, is_centered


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
