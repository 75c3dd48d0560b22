"""Undoing whatever extra forward passes do to a recipe's weights, attributes, closures and globals."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checkpoint.encoding import tensor_checksum
from ..checkpoint.python_state import fingerprint, is_iterator
from ..introspection import (
    COLLECTIONS,
    GENERATORS,
    MAX_ITEMS_SEARCHED,
    ModuleScope,
    get_generator_state,
    recipe_scopes,
    set_generator_state,
)
from ..recipe import Recipe

MAX_COPIED_BYTES = 2**26  # Outside of a module, a larger tensor or array is taken for data that nothing changes.


class Rollback:
    """A copy of the recipe's state at one moment. Tensors are copied to the CPU, so that no GPU memory is needed."""

    def __init__(self, recipe: Recipe, *, without: Iterable[nn.Module | Tensor] = ()) -> None:
        """The attributes of the modules in `without` are left out, and so are the values of the tensors in it."""
        left_out = set(map(id, without))
        scopes = [scope for scope in recipe_scopes(recipe) if id(getattr(scope, "module", None)) not in left_out]
        self.scopes = [(scope, scope.read()) for scope in scopes]
        self.is_complete = True
        self.contents: dict[int, tuple[str, Any, Any]] = {}  # By id: a mutable object's path, itself, and a copy.
        for scope, variables in self.scopes:
            for name, value in variables.items():
                for item in _nested(value):
                    self.is_complete &= not is_iterator(item)
                    is_new = id(item) not in self.contents and id(item) not in left_out
                    if is_new and _needs_copy(item, in_module=isinstance(scope, ModuleScope)):
                        self.contents[id(item)] = (f"{scope.path}.{name}", item, _copy_contents(item))

    def restore(self) -> dict[str, Any]:
        """Put everything back. Returns a fingerprint of what each changed variable held, by its path."""
        changed = {}
        for scope, variables in self.scopes:
            current = scope.read()
            for name in current.keys() | variables.keys():
                if name in current and name in variables and current[name] is variables[name]:
                    continue
                changed[f"{scope.path}.{name}"] = fingerprint(current.get(name))
                if name in variables:
                    scope.write(name, variables[name])
                else:
                    scope.delete(name)

        for path, item, saved in self.contents.values():
            if not _has_contents(item, saved):
                changed[path] = tensor_checksum(item) if isinstance(item, Tensor) else fingerprint(item)
                _put_contents(item, saved)
        return changed


def _nested(value: Any, depth: int = 4) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, (dict, *COLLECTIONS)) and len(value) <= MAX_ITEMS_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested(item, depth - 1)


def _needs_copy(item: Any, *, in_module: bool) -> bool:
    if isinstance(item, Tensor) and (item.layout != torch.strided or item.grad_fn or item.is_meta):
        return False
    if isinstance(item, Tensor | np.ndarray):
        return in_module or item.nbytes <= MAX_COPIED_BYTES
    return isinstance(item, (dict, *COLLECTIONS, *GENERATORS)) and not isinstance(item, tuple)


def _copy_contents(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.detach().to("cpu", copy=True)
    return get_generator_state(item) if isinstance(item, GENERATORS) else copy(item)


def _has_contents(item: Any, saved: Any) -> bool:
    if isinstance(item, Tensor):
        return torch.equal(item.detach().cpu(), saved)
    if isinstance(item, np.ndarray):
        return item.tobytes() == saved.tobytes()
    if isinstance(item, GENERATORS):
        return fingerprint(get_generator_state(item)) == fingerprint(saved)
    if isinstance(item, dict):
        return item.keys() == saved.keys() and all(item[key] is saved[key] for key in saved)
    if isinstance(item, set):
        return item == saved
    return len(item) == len(saved) and all(now is then for now, then in zip(item, saved, strict=True))


def _put_contents(item: Any, saved: Any) -> None:
    if isinstance(item, Tensor) and item.shape == saved.shape and item.is_contiguous():
        item.data.copy_(saved)
    elif isinstance(item, Tensor):
        item.data = saved.to(item.device, copy=True)
    elif isinstance(item, np.ndarray):
        item[...] = saved
    elif isinstance(item, GENERATORS):
        set_generator_state(item, saved)
    elif isinstance(item, dict | set):
        item.clear()
        item.update(saved)
    else:
        item.clear()
        item.extend(saved)
