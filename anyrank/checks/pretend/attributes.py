"""Tensors and modules that a model keeps in plain attributes, where `Module.to` does not look."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn


class Attribute(NamedTuple):
    module: nn.Module
    name: str

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"


def plain_attributes(model: nn.Module) -> dict[Attribute, Any]:
    """Return what the model's modules hold besides their parameters, buffers and submodules."""
    built_in = vars(nn.Module())
    attributes = {Attribute(module, name): value for module in model.modules() for name, value in vars(module).items()}
    return {attribute: value for attribute, value in attributes.items() if attribute.name not in built_in}


def held_by(value: Any, kind: Any, depth: int = 6) -> Iterator[Any]:
    """Yield the tensors or the modules, as `kind` says, in lists, dicts and objects such as distributions."""
    if isinstance(value, kind):
        yield value
    elif depth == 0 or isinstance(value, Tensor | nn.Module):
        return
    elif isinstance(value, Mapping | list | tuple | set):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from held_by(item, kind, depth - 1)
    elif hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
        yield from held_by(vars(value), kind, depth - 1)
