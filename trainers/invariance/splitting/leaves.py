"""The leaves of a module's arguments or results. Unlike a batch, these may be any library's objects."""

from collections.abc import Callable, Iterable
from copy import copy
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor

from ...batching.nested import map_tensors

MAX_DEPTH = 4  # Of objects within objects.


def map_leaves(function: Callable[[Any], Any], data: Any, depth: int = MAX_DEPTH) -> Any:
    """Return a copy of `data`, with `function` applied to each tensor and each plain value.

    This also looks into objects such as a distribution, or a transformer's cache.
    """

    def on_other(value: Any) -> Any:
        is_opaque = callable(value) or isinstance(value, Enum | ModuleType) or not hasattr(value, "__dict__")
        if is_opaque or depth == 0:
            return function(value)
        result = copy(value)
        vars(result).update(map_leaves(function, vars(value), depth - 1))
        return result

    return map_tensors(function, data, on_other, is_leaf=callable)


def leaves_of(data: Any) -> list[Any]:
    if isinstance(data, Tensor):
        return [data]
    if type(data) in (tuple, list, dict):  # The commonest containers take a shorter way, here and below.
        return [leaf for item in (data.values() if type(data) is dict else data) for leaf in leaves_of(item)]
    leaves = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(collect, data)
    return leaves


def with_leaves(data: Any, leaves: Iterable[Any]) -> Any:
    """Return a copy of `data` that has other leaves."""
    remaining = iter(leaves)
    if isinstance(data, Tensor):
        return next(remaining)
    if type(data) is dict:
        return {key: with_leaves(item, remaining) for key, item in data.items()}
    if type(data) in (tuple, list):
        return type(data)([with_leaves(item, remaining) for item in data])
    return map_leaves(lambda _leaf: next(remaining), data)
