"""The leaves of a module's arguments or results. Unlike a batch, these may be any library's objects."""

from collections.abc import Callable, Sequence
from copy import copy
from enum import Enum
from types import ModuleType
from typing import Any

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
    leaves = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(collect, data)
    return leaves


def with_leaves(data: Any, leaves: Sequence[Any]) -> Any:
    """Return a copy of `data` that has other leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _leaf: next(remaining), data)
