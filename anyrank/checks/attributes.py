"""Tensors and modules that a model keeps in plain attributes, where `Module.to` does not look."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyrank.trainers.locations import SourceLocation, attribute_location

from .devices import OWN_GPU, Placement, placement_of, set_placement
from .recipe_gpu import RecipeGPU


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


def inspect_attributes(model: nn.Module, gpu: RecipeGPU) -> dict[str, SourceLocation]:
    """Report the attributes that are surely wrong.

    A tensor on the CPU is no fault if the model moves it when it uses it. Such attributes are marked, and returned
    with the lines that assign them. Nor is a module that never runs, so `gpu` reports a module when it does.
    """
    registered = {*model.modules(), *model.parameters(), *model.buffers()}
    on_cpu = {}
    for attribute, value in plain_attributes(model).items():
        name = str(attribute)
        assigned_at = attribute_location(attribute.module, attribute.name, in_constructor=True)
        for item in tensors_and_modules_in(value):
            tensors = [*item.parameters(), *item.buffers()] if isinstance(item, nn.Module) else [item]
            if item in registered or not tensors:
                continue
            placement = placement_of(tensors[0]) or Placement()
            location = assigned_at or placement.origin
            if isinstance(item, nn.Module | nn.Parameter):
                for tensor in set(tensors) - registered:
                    gpu.unregistered[tensor] = (location, name)
                    tensor.data = tensor.data.to(OWN_GPU)  # Otherwise each use would report this fault again.
            elif placement.on_gpu:
                gpu.findings.report("attribute-on-gpu", location, attribute=name)
            elif item.dim():
                set_placement(item, Placement(origin=location, attribute=name))
                if assigned_at:
                    on_cpu[name] = assigned_at
    return on_cpu


def tensors_and_modules_in(value: Any, depth: int = 4) -> Iterator[Tensor | nn.Module]:
    """Look into lists, dicts and objects such as distributions."""
    if isinstance(value, Tensor | nn.Module):
        yield value
    elif depth == 0:
        return
    elif isinstance(value, Mapping | list | tuple | set):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from tensors_and_modules_in(item, depth - 1)
    elif hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
        yield from tensors_and_modules_in(vars(value), depth - 1)
