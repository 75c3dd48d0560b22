"""Everything that a model remembers: its parameters and buffers, and what its modules keep in plain attributes."""

from collections import deque
from collections.abc import Collection
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

BUILT_IN_ATTRIBUTES = vars(nn.Module()).keys()  # Every module has these, such as `training` and its hooks.


class Attribute(NamedTuple):
    """A parameter, a buffer or a plain attribute of one module."""

    module: nn.Module
    name: str

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"

    @property
    def kind(self) -> tuple[type, str]:
        """This is the same for the attribute in every module of one class."""
        return type(self.module), self.name

    @property
    def container(self) -> dict[str, Any]:
        """The dict in which the module keeps it."""
        if self.name in self.module._parameters:
            return self.module._parameters
        if self.name in self.module._buffers:
            return self.module._buffers
        return vars(self.module)

    @property
    def is_plain(self) -> bool:
        """Whether it is neither a parameter nor a buffer, so that `Module.to` does not move it."""
        return self.container is vars(self.module)

    @property
    def is_in_state_dict(self) -> bool:
        return not self.is_plain and self.name not in self.module._non_persistent_buffers_set


def attributes_of(model: nn.Module) -> dict[Attribute, Any]:
    attributes = {}
    for module in model.modules():
        for name, value in (*vars(module).items(), *module._parameters.items(), *module._buffers.items()):
            if name not in BUILT_IN_ATTRIBUTES:
                attributes[Attribute(module, name)] = value
    return attributes


class Snapshot:
    """A model's state at one moment. It can tell what has changed since, and undo that."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.objects = {attribute: _shallow_copy(value) for attribute, value in attributes_of(model).items()}
        self.values = {attribute: _copy_of_leaves(value) for attribute, value in self.objects.items()}

    def changed(self) -> list[Attribute]:
        return [attribute for attribute, value in attributes_of(self.model).items() if self._differs(attribute, value)]

    def restore(self, *, keep: Collection[Attribute] = ()) -> None:
        for attribute in self.changed():
            if attribute in keep:
                continue
            if attribute not in self.objects:
                del attribute.container[attribute.name]
                continue
            original = self.objects[attribute]
            attribute.container[attribute.name] = _shallow_copy(original)
            for leaf, value in zip(_leaves(original), self.values[attribute], strict=True):
                if isinstance(leaf, Tensor) and not _equal(leaf, value):
                    leaf.data = value.to(leaf.device, copy=True)

    def _differs(self, attribute: Attribute, value: Any) -> bool:
        saved = self.values.get(attribute)
        current = _leaves(value)
        return saved is None or len(saved) != len(current) or not all(map(_equal, current, saved))


def _shallow_copy(value: Any) -> Any:
    return copy(value) if isinstance(value, list | dict | deque) else value


def _leaves(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor | int | float)]


def _copy_of_leaves(value: Any) -> list[Any]:
    return [leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in _leaves(value)]


def _equal(current: Any, saved: Any) -> bool:
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        return current.layout != torch.strided or _has_same_values(current.detach().cpu(), saved)
    return current is saved or (type(current) is type(saved) and current == saved)


def _has_same_values(current: Tensor, saved: Tensor) -> bool:
    if torch.equal(current, saved):
        return True
    return current.shape == saved.shape and bool(((current == saved) | (current.isnan() & saved.isnan())).all())
