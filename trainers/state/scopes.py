"""Finding the variables that a recipe's objects hold: attributes, closures, and the globals that its code names.

A `state_dict` knows nothing of a counter in `self.calls`, or of a dataset's own random generator. This does.
"""

import inspect
import random
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..locations import is_user_class, is_user_function
from ..recipe import CoupledLoss, Recipe, all_phases, learning_functions

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
COLLECTIONS = (list, tuple, set, deque)
MAX_ITEMS_SEARCHED = 1000  # A longer collection holds data, and is not searched for further objects.
# Every module has the first of these, such as its hooks. The loop itself sets `forward` on some.
BUILT_IN_MODULE_ATTRIBUTES = {*vars(nn.Module()), "forward"}


class Scope:
    """Some variables that belong together, such as one object's attributes. `path` names them in messages."""

    def __init__(self, path: str, variables: dict[str, Any]) -> None:
        self.path = path
        self.variables = variables

    def read(self) -> dict[str, Any]:
        return dict(self.variables)

    def write(self, name: str, value: Any) -> None:
        self.variables[name] = value

    def delete(self, name: str) -> None:
        del self.variables[name]

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Give each variable the object that it held when `read` returned `saved`."""
        current = self.read()
        for name in current.keys() - saved.keys():
            self.delete(name)
        for name, value in saved.items():
            if name not in current or current[name] is not value:
                self.write(name, value)


class ModuleScope(Scope):
    """A module's plain attributes, parameters and buffers."""

    def __init__(self, path: str, module: nn.Module) -> None:
        super().__init__(path, vars(module))
        self.module = module

    def read(self) -> dict[str, Any]:
        plain = {name: value for name, value in self.variables.items() if name not in BUILT_IN_MODULE_ATTRIBUTES}
        # A TorchScript module keeps these in objects that are no dicts.
        return plain | dict(self.module._parameters.items()) | dict(self.module._buffers.items())

    def write(self, name: str, value: Any) -> None:
        setattr(self.module, name, value)

    def delete(self, name: str) -> None:
        delattr(self.module, name)


class ClassScope(Scope):
    def __init__(self, cls: type) -> None:
        super().__init__(cls.__qualname__, {})
        self.cls = cls

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.cls).items() if not name.startswith(("__", "_abc_"))}

    def write(self, name: str, value: Any) -> None:
        setattr(self.cls, name, value)

    def delete(self, name: str) -> None:
        delattr(self.cls, name)


class FunctionScope(Scope):
    """The variables of a function's closure, and the globals that its code names."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__(f"{function.__qualname__}()", function.__globals__)
        self.global_names = sorted(_names_in(function.__code__))
        self.cells: dict[str, CellType] = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )

    def read(self) -> dict[str, Any]:
        values = {name: self.variables[name] for name in self.global_names if name in self.variables}
        for name, cell in self.cells.items():
            with suppress(ValueError):  # The variable has no value yet.
                values[name] = cell.cell_contents
        return values

    def write(self, name: str, value: Any) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value
        else:
            self.variables[name] = value

    def delete(self, name: str) -> None:
        if name in self.cells:
            del self.cells[name].cell_contents
        else:
            del self.variables[name]


def recipe_scopes(recipe: Recipe) -> list[Scope]:
    """Return the scopes of the model and of the functions that the loop calls, but not those of the datasets."""
    roots: dict[str, Any] = {"model": recipe.model, "augment": recipe.augment, "metrics": recipe.metrics}
    for phase in all_phases(recipe):
        if phase.rule:
            roots[f"{phase.name} rule"] = (phase.rule.statistics, phase.rule.change)
        elif isinstance(phase.loss, CoupledLoss):
            roots[f"{phase.name} loss"] = (phase.loss.embed, phase.loss.combine)
        elif phase.updates:
            roots[f"{phase.name} updates"] = learning_functions(phase)
        else:
            roots[f"{phase.name} loss"] = phase.loss
    for number, callback in enumerate(recipe.callbacks):
        if not hasattr(callback, "state_dict"):  # Otherwise it says itself what its state is.
            roots[f"callbacks[{number}]"] = callback
    return scopes_under(roots, recipe)


def scopes_under(roots: Mapping[str, Any], recipe: Recipe) -> list[Scope]:
    """Return the scopes that some of a recipe's objects lead to, other than those of its datasets."""
    datasets = [recipe.train, recipe.val, recipe.test]
    return find_scopes(roots, lambda value: may_hold_state(value) and not any(value is each for each in datasets))


def may_hold_state(value: Any) -> bool:
    """Whether a forward pass may keep something in this object."""
    if isinstance(value, Dataset | torch.optim.Optimizer):
        return False
    return isinstance(value, nn.Module | SimpleNamespace | Namespace) or is_user_class(type(value))


def find_scopes(roots: Mapping[str, Any], may_enter: Callable[[Any], bool]) -> list[Scope]:
    """Follow every reference from `roots`: into the user's functions and classes, and the objects that `may_enter`."""
    scopes: list[Scope] = []
    visited: dict[int, Any] = {}  # This holds on to the objects, so that no other can get the same id.
    path_counts: Counter[str] = Counter()
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if value is None or isinstance(value, str | int | float | Tensor | np.ndarray) or id(value) in visited:
            continue
        visited[id(value)] = value
        queue.extend(_references(path, value))

        scope = _scope_of(path, value, may_enter)
        if scope:
            path_counts[scope.path] += 1
            if path_counts[scope.path] > 1:  # Two lambdas, for example, have the same name.
                scope.path += f"#{path_counts[scope.path]}"
            scopes.append(scope)
            queue.extend((f"{scope.path}.{name}", item) for name, item in scope.read().items())
            if not isinstance(value, type | FunctionType):
                queue.append((path, type(value)))
    return scopes


def _scope_of(path: str, value: Any, may_enter: Callable[[Any], bool]) -> Scope | None:
    if isinstance(value, FunctionType):
        return FunctionScope(value) if is_user_function(value) else None
    if isinstance(value, type):
        return ClassScope(value) if is_user_class(value) else None
    if inspect.ismodule(value) or not hasattr(value, "__dict__") or not may_enter(value):
        return None
    return ModuleScope(path, value) if isinstance(value, nn.Module) else Scope(path, vars(value))


def _references(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `value` holds outside of any variable, such as a list's items."""
    if isinstance(value, nn.Module):
        yield from ((f"{path}.{name}", child) for name, child in value.named_children())
    elif isinstance(value, dict) and len(value) <= MAX_ITEMS_SEARCHED:
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, list | tuple | deque) and len(value) <= MAX_ITEMS_SEARCHED:
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, partial):
        yield from ((path, value.func), (path, value.args), (path, value.keywords))
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", {}):
        yield path, value.__wrapped__
    elif isinstance(value, type) and is_user_class(value):
        yield from ((path, member) for member in (*value.__bases__, *vars(value).values()))


@cache
def _names_in(code: CodeType) -> set[str]:
    names = {name for name in code.co_names if not name.startswith("__")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def get_generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return None
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.SystemRandom):
        return
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
