"""What callbacks change in a dataset, such as the level of a curriculum.

A checkpoint has to hold it. And workers have their own copy of the dataset, so they have to start again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..batching.dataset_state import holds_trained_weights
from ..batching.stream import Stream
from ..recipe import Recipe, all_phases, learning_functions
from ..state.encoding import can_encode
from ..state.fingerprint import fingerprint
from ..state.python_state import CPU, Key, cannot_save, restore_value
from ..state.scopes import COLLECTIONS, GENERATORS, ClassScope, Scope, find_scopes, get_generator_state

MAX_COMPARED_AFTER_STEPS = 256  # After each step, a larger list or array is judged only by its identity and length.


class DatasetChanges:
    """Only what changes while a callback runs counts. A cache that a dataset fills while it loads does not."""

    def __init__(self, recipe: Recipe, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self.changed: set[Key] = set()
        self.scopes = {scope.path: scope for scope in _scopes_within_reach(recipe)}

    @contextmanager
    def watching(self, *, thoroughly: bool) -> Iterator[None]:
        before = self._stamps(thoroughly)
        yield
        changed = {key for key, stamp in self._stamps(thoroughly).items() if before.get(key) != stamp}
        if changed:
            self.changed |= changed
            self.on_change()

    def state_dict(self, warn: Callable[[str], None]) -> dict[Key, Any]:
        state = {}
        for path, name in sorted(self.changed):
            value = self.scopes[path].read().get(name)
            if isinstance(value, GENERATORS):
                value = get_generator_state(value)
            if can_encode(value):
                state[path, name] = value
            else:
                warn(cannot_save(f"{path}.{name}", value))
        return state

    def load_state_dict(self, state: Mapping[Key, Any]) -> None:
        for (path, name), value in state.items():
            if path in self.scopes:
                scope = self.scopes[path]
                scope.write(name, restore_value(scope.read().get(name), value, CPU))
                self.changed.add((path, name))

    def _stamps(self, thoroughly: bool) -> dict[Key, Any]:
        return {
            (path, name): _stamp(value, thoroughly)
            for path, scope in self.scopes.items()
            for name, value in scope.read().items()
        }


def _stamp(value: Any, thoroughly: bool) -> Any:
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, (np.ndarray, dict, *COLLECTIONS)):
        size = value.size if isinstance(value, np.ndarray) else len(value)
        if size > MAX_COMPARED_AFTER_STEPS and not thoroughly:
            return id(value), size
        return fingerprint(value, depth=1 if size > MAX_COMPARED_AFTER_STEPS else 3)
    return id(value) if isinstance(value, GENERATORS) and not thoroughly else fingerprint(value)


def is_steered(dataset: Any, recipe: Recipe) -> bool:
    """Whether a callback or the loss can reach an object of the dataset's, or the dataset holds trained weights."""
    may_enter = partial(_may_enter, recipe)
    functions = [function for phase in all_phases(recipe) for function in learning_functions(phase)]
    reachable = set(_identities(find_scopes({"steering": [*recipe.callbacks, *functions]}, may_enter)))
    objects = [scope for scope in find_scopes({"dataset": dataset}, may_enter) if type(scope) is Scope]
    return holds_trained_weights(dataset) or not reachable.isdisjoint(_identities(objects))


def may_share_globals(dataset: Any, recipe: Recipe) -> bool:
    """Whether a callback's code names a global or a closure's variable of the dataset's code, that holds plain data."""

    def variables_of(root: Any) -> set[tuple[int, str]]:
        scopes = find_scopes({"root": root}, partial(_may_enter, recipe))
        return {
            (id(getattr(scope, "cls", scope.variables)), name)
            for scope in scopes
            for name, value in scope.read().items()
            if not callable(value) and not isinstance(value, ModuleType)
        }

    return not variables_of(list(recipe.callbacks)).isdisjoint(variables_of(dataset))


def _may_enter(recipe: Recipe, value: Any) -> bool:
    return value is not recipe.model and not isinstance(value, (Logger, Optimizer, *GENERATORS))


def _scopes_within_reach(recipe: Recipe) -> list[Scope]:
    """Return those scopes of the datasets and the collate function that a callback can reach too."""
    if not recipe.callbacks:
        return []

    may_enter = partial(_may_enter, recipe)
    splits = {"train": recipe.train, "val": recipe.val, "test": recipe.test, "collate": recipe.collate}
    roots = {name: split.source if isinstance(split, Stream) else split for name, split in splits.items()}
    reachable = set(_identities(find_scopes({"callbacks": list(recipe.callbacks)}, may_enter)))
    return [scope for scope in find_scopes(roots, may_enter) if not reachable.isdisjoint(_identities([scope]))]


def _identities(scopes: Sequence[Scope]) -> Iterator[int]:
    """Yield the identity of whatever holds each scope's variables, and of each list, dict or array among those."""
    for scope in scopes:
        yield id(scope.cls if isinstance(scope, ClassScope) else scope.variables)
        yield from (
            id(value) for value in scope.read().values() if isinstance(value, list | dict | Tensor | np.ndarray)
        )
