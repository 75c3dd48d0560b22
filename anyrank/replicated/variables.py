"""A quick look at the variables that a script's own modules may change in `forward`, as by `self.log.append(x)`.

A probe looks deeply, but only now and then. This runs around every call. It gives a cue if a call changes other
variables than before, and undoes that if the call has to run again.
"""

from collections.abc import Iterable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from anyrank.trainers.locations import is_user_class, is_user_function
from anyrank.trainers.state.scopes import BUILT_IN_MODULE_ATTRIBUTES, FunctionScope, Scope

MAX_COPIED_ITEMS = 1000  # Of a longer list, only the length is kept.


@cache
def _globals_of(cls: type) -> list[Scope] | None:
    """Return None for a library's class."""
    if not is_user_class(cls):
        return None
    methods = [each for each in vars(cls).values() if isinstance(each, FunctionType) and each.__name__ != "__init__"]
    return [FunctionScope(each) for each in methods if is_user_function(each)]


def scopes_of_own_modules(layers: Iterable[nn.Module]) -> list[Scope]:
    classes: dict[nn.Module, Any] = {layer: type(layer) for layer in layers}
    own = [layer for layer, cls in classes.items() if _globals_of(cls) is not None]
    shared = [scope for cls in dict.fromkeys(classes.values()) for scope in _globals_of(cls) or []]
    return [*(Scope("", vars(layer)) for layer in own), *shared]


class Variables:
    def __init__(self, scopes: list[Scope]) -> None:
        self.scopes = scopes
        self.values = [_read(scope) for scope in scopes]
        containers = [value for values in self.values for value in values.values() if type(value) in (list, dict)]
        self.contents = [
            (each, len(each), each.copy() if len(each) <= MAX_COPIED_ITEMS else None) for each in containers
        ]

    def describe_changes(self) -> int:
        """Return a number that stands for the set of variables that have changed since."""
        names: list[Any] = []
        for scope, old in zip(self.scopes, self.values, strict=True):
            names += [name for name, value in _read(scope).items() if name not in old or old[name] is not value]
        grown = [number for number, (container, length, _) in enumerate(self.contents) if len(container) != length]
        return hash((*names, *grown))

    def restore(self) -> None:
        for scope, old in zip(self.scopes, self.values, strict=True):
            current = _read(scope)
            for name in current.keys() - old.keys():
                scope.delete(name)
            for name, value in old.items():
                if name not in current or current[name] is not value:
                    scope.write(name, value)
        for container, length, contents in self.contents:
            if contents is not None:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            elif isinstance(container, list):
                del container[length:]


def _read(scope: Scope) -> dict[str, Any]:
    values = scope.read()
    return {name: values[name] for name in values if name not in BUILT_IN_MODULE_ATTRIBUTES}
