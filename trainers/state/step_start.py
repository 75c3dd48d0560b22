"""Undoing the forward pass of a step that was dropped half-way, such as its update of BatchNorm's statistics.

Any step may be dropped, so this is saved before each one, and has to cost next to nothing. A `Snapshot` would take
milliseconds. Here the recipe is searched only now and then, and whatever is large and has not been seen to change is
not copied. Its version is noted instead, so that a change which cannot be undone is at least noticed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .buffers import assign, parameters_likely_to_change
from .fingerprint import is_iterator
from .scopes import GENERATORS, MAX_ITEMS_SEARCHED, ClassScope, FunctionScope, ModuleScope, Scope
from .snapshot import Variable, copy_contents, nested_items, put_contents

MAX_SMALL_BYTES = 2**18
IMMUTABLE = (str, int, float)


class StepStart:
    """`written` has the variables that a dry run has seen a forward pass change in place."""

    def __init__(self, find_scopes: Callable[[], list[Scope]], written: Iterable[Variable]) -> None:
        self.find_scopes = find_scopes
        self.variables = [each for each in written if not all(map(_is_always_copied, _tensors_in(each.value)))]
        self.written: set[int] = set()  # The identities of tensors. Moving a model may give it new buffers.
        self._saves = 0
        self._lengths: list[int] = []

    def save(self) -> None:
        self._saves += 1
        is_search_due = self._saves.bit_count() == 1  # The gaps between two searches double.
        if is_search_due:
            self._search()
        self._values = [each.copy() for each in self._dicts] + [scope.read() for scope in self._other_scopes]

        # A variable may keep its object while that changes in place. So those objects are copied too.
        lengths = list(map(len, self._values))
        if is_search_due or lengths != self._lengths:
            self._lengths = lengths
            self._places = self._places_of_objects()
            self._objects: list[Any] | None = None
        objects = [self._values[number].get(name) for number, name in self._places]
        if self._objects is None or not all(map(is_, objects, self._objects)):
            self._objects = objects
            self._sort_objects()
        self._copy_objects()

    def note_writes(self) -> None:
        """Call this before the update. What the forward pass has changed in place is copied from now on."""
        if self._versions != self._versions_now():
            pairs = zip(self._watched, self._versions, strict=True)
            self.written.update(id(tensor) for tensor, version in pairs if tensor._version != version)
            self._objects = None

    def restore(self) -> bool:
        """Return whether all that has changed could be put back."""
        for current, saved in zip(self._dicts, self._values, strict=False):
            for name in (current.keys() | saved.keys()) - {"forward"}:  # The loop itself sets that on some modules.
                if name in saved:
                    current[name] = saved[name]
                else:
                    del current[name]
        for scope, saved in zip(self._other_scopes, self._values[len(self._dicts) :], strict=True):
            _restore_scope(scope, saved)

        for tensors, copies in self._copies:
            for tensor, saved_tensor in zip(tensors, copies, strict=True):
                assign(tensor, saved_tensor)
        for item, contents in zip(self._containers, self._contents, strict=True):
            put_contents(item, contents)
        for log, length in zip(self._logs, self._log_lengths, strict=True):
            del log[length:]
        return not self._has_iterator and self._versions == self._versions_now()

    def _search(self) -> None:
        self._dicts: list[dict[str, Any]] = []  # These are much faster to copy than a scope is to read.
        self._other_scopes: list[Scope] = []
        self._parameters: list[nn.Parameter] = []
        self._ignored: set[int] = set()
        for scope in self.find_scopes():
            module = scope.module if isinstance(scope, ModuleScope) else None
            if isinstance(scope, FunctionScope | ClassScope) or isinstance(module, torch.jit.ScriptModule):
                self._other_scopes.append(scope)
                continue
            self._dicts.append(scope.variables)
            if module is not None:
                self._dicts += [module._buffers] if module._buffers else []
                self._parameters += module.parameters(recurse=False)
                self._ignored |= {id(scope.variables[name]) for name in scope.variables.keys() - scope.read().keys()}
                small = [each for each in parameters_likely_to_change(module) if _is_small(each)]
                self.written.update(map(id, small))

    def _places_of_objects(self) -> list[tuple[int, str]]:
        return [
            (number, name)
            for number, values in enumerate(self._values)
            for name, value in values.items()
            if value is None or (id(value) not in self._ignored and any(map(_may_change, nested_items(value))))
        ]

    def _sort_objects(self) -> None:
        items = {id(item): item for value in self._objects or () for item in nested_items(value) if _may_change(item)}
        items |= {id(parameter): parameter for parameter in self._parameters}
        self.written.update(id(tensor) for variable in self.variables for tensor in _tensors_in(variable.value))
        self._has_iterator = any(map(is_iterator, items.values()))
        self._watched: list[Tensor] = []
        self._containers: list[Any] = []
        self._logs: list[list[Any]] = []  # A long list is taken to change only at its end.
        by_kind: dict[object, list[Tensor]] = defaultdict(list)
        for item in items.values():
            if isinstance(item, Tensor):
                if id(item) in self.written or _is_always_copied(item):
                    by_kind[item.device, item.dtype].append(item)
                elif not item.is_inference():
                    self._watched.append(item)
            elif isinstance(item, list) and not _is_small(item):
                self._logs.append(item)
            elif not is_iterator(item) and (_is_small(item) or isinstance(item, deque)):
                self._containers.append(item)
        self._copies = [(tensors, [torch.empty_like(each) for each in tensors]) for tensors in by_kind.values()]
        self._shapes = self._shapes_now()

    def _copy_objects(self) -> None:
        if self._copies:
            if self._shapes != self._shapes_now():  # As after `resize_`, or after an assignment to `.data`.
                self._sort_objects()
            with torch.no_grad():
                for tensors, copies in self._copies:  # A GPU copies each kind with a single kernel.
                    torch._foreach_copy_(copies, tensors)
        self._contents = list(map(copy_contents, self._containers))
        self._log_lengths = list(map(len, self._logs))
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        return [tensor._version for tensor in self._watched]

    def _shapes_now(self) -> list[torch.Size]:
        return [tensor.shape for tensors, _ in self._copies for tensor in tensors]


def _may_change(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.layout == torch.strided and not item.is_meta
    if isinstance(item, IMMUTABLE):
        return False
    return isinstance(item, (np.ndarray, dict, list, set, deque, *GENERATORS)) or is_iterator(item)


def _tensors_in(value: Any) -> list[Tensor]:
    return [item for item in nested_items(value) if isinstance(item, Tensor) and _may_change(item)]


def _is_always_copied(tensor: Tensor) -> bool:
    return _is_small(tensor) and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _is_small(item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray):
        return item.nbytes <= MAX_SMALL_BYTES
    return isinstance(item, GENERATORS) or len(item) <= MAX_ITEMS_SEARCHED


def _restore_scope(scope: Scope, saved: dict[str, Any]) -> None:
    current = scope.read()
    for name in current.keys() - saved.keys():
        scope.delete(name)
    for name, value in saved.items():
        if name not in current or current[name] is not value:
            scope.write(name, value)
