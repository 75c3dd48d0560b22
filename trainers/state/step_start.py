"""Undoing the forward pass of a step that was dropped half-way, such as its update of BatchNorm's statistics.

Any step may be dropped, so this is saved before each one, and has to cost next to nothing. A `Snapshot` would take
milliseconds. Here the recipe is searched only when it holds new objects, and now and then.
"""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .buffers import parameters_likely_to_change
from .saved_objects import IMMUTABLE, SavedObjects, is_always_copied, is_small, may_change
from .scopes import BUILT_IN_MODULE_ATTRIBUTES, ClassScope, FunctionScope, ModuleScope, Scope, may_hold_state
from .snapshot import Snapshot, Variable, nested_items

HOOKS = [name for name in BUILT_IN_MODULE_ATTRIBUTES if "_hooks" in name]


class StepStart:
    """`written` has the variables that a dry run has seen a forward pass change in place."""

    def __init__(self, find_scopes: Callable[[], list[Scope]], written: Iterable[Variable] = ()) -> None:
        self.find_scopes = find_scopes
        self._written_variables = [each for each in written if not all(map(is_always_copied, nested_items(each.value)))]
        self._written: set[int] = set()
        self._saves = 0
        self._is_saved = False
        self._holders: dict[int, Any] = {}  # The objects that the latest search has found variables in.
        self._layout: object = None
        self._saved_objects = SavedObjects((), self._written)

    def save(self, overwritten: Snapshot | None = None) -> None:
        """`overwritten` has the first values of variables that the step only writes, such as an attention map.

        Their present values are not kept, since those would then take memory beside the new ones.
        """
        self._is_saved = False
        self._overwritten = overwritten
        self._saves += 1
        if self._saves.bit_count() == 1:  # The gaps between two searches double.
            self._search()
        if not self._has_same_objects() and not self._sort_objects():
            self._search()
            self._has_same_objects()
            self._sort_objects()
        self._saved_objects.save()
        self._flags = [parameter.requires_grad for parameter in self._parameters]
        self._next_hook = RemovableHandle.next_id
        self._is_saved = True

    def note_writes(self) -> None:
        """Call this before the update. What the forward pass has changed in place is copied from now on."""
        self._saved_objects.note_writes()

    def restore(self) -> bool:
        """Return whether all that may have changed could be put back."""
        if not self._is_saved:  # Saving itself has run out of memory, so nothing has run yet.
            return True
        if self._overwritten:
            self._overwritten.restore(keeps_modes=True)
        present = self._read()
        for number, name in self._overwritten_places:
            self._values[number] |= {name: present[number][name]} if name in present[number] else {}
        for (_, current), saved in zip(self._dicts, self._values, strict=False):
            for name in current.keys() - saved.keys() - {"forward"}:  # The loop itself sets that on some modules.
                del current[name]
            current.update({name: value for name, value in saved.items() if name != "forward"})
        for scope, saved in zip(self._other_scopes, self._values[len(self._dicts) :], strict=True):
            scope.restore(saved)

        # A loss may freeze a part or add a hook for one call, and has not got as far as undoing that.
        for parameter, flag in zip(self._parameters, self._flags, strict=True):
            parameter.requires_grad_(flag)
        for hooks in (vars(module).get(name, {}) for module in self._modules for name in HOOKS):
            for number in [number for number in hooks if number >= self._next_hook]:
                del hooks[number]
        return self._saved_objects.restore()

    def _search(self) -> None:
        self._dicts: list[tuple[str, dict[str, Any]]] = []  # These are much faster to copy than a scope is to read.
        self._other_scopes: list[Scope] = []
        self._modules: list[nn.Module] = []
        self._layout = None
        for scope in self.find_scopes():
            module = scope.module if isinstance(scope, ModuleScope) else None
            if isinstance(scope, FunctionScope | ClassScope) or isinstance(module, torch.jit.ScriptModule):
                self._other_scopes.append(scope)
            elif module is None:
                self._dicts.append((scope.path, scope.variables))
            else:
                self._dicts += [(scope.path, each) for each in (vars(module), module._buffers, module._modules) if each]
                self._modules.append(module)
                self._written.update(id(each) for each in parameters_likely_to_change(module) if is_small(each))
        self._parameters = [each for module in self._modules for each in module.parameters(recurse=False)]
        self._is_searched = True

    def _read(self) -> list[dict[str, Any]]:
        return [each.copy() for _, each in self._dicts] + [scope.read() for scope in self._other_scopes]

    def _has_same_objects(self) -> bool:
        """Note each variable's value, and return whether those that may change in place are as in the last step."""
        self._values = self._read()
        layout = self._overwritten, list(map(len, self._values))
        is_same = layout == self._layout
        if not is_same:
            self._layout = layout
            self._find_places()
        for number, name in self._overwritten_places:
            self._values[number].pop(name, None)

        objects = [self._values[number].get(name) for number, name in self._places]
        is_same = is_same and all(map(is_, objects, self._objects)) and not self._saved_objects.has_other_layout()
        self._objects: list[Any] = objects
        return is_same

    def _find_places(self) -> None:
        paths = [path for path, _ in self._dicts] + [scope.path for scope in self._other_scopes]
        overwritten = set(map(str, self._overwritten.variables)) if self._overwritten else set()
        self._places: list[tuple[int, str]] = []
        self._overwritten_places: list[tuple[int, str]] = []
        for number, (path, values) in enumerate(zip(paths, self._values, strict=True)):
            for name in values.keys() - BUILT_IN_MODULE_ATTRIBUTES:
                if f"{path}.{name}" in overwritten:
                    self._overwritten_places.append((number, name))
                elif any(type(item) not in (*IMMUTABLE, tuple) for item in nested_items(values[name])):
                    self._places.append((number, name))

    def _sort_objects(self) -> bool:
        """Return False if some of them are new, and have variables of their own."""
        items = [item for value in self._objects for item in nested_items(value) if type(item) not in IMMUTABLE]
        holders = {id(item): item for item in items if not may_change(item) and _has_variables(item)}
        if not self._is_searched and holders.keys() - self._holders.keys():
            return False
        self._holders = holders
        self._is_searched = False
        self._written.update(id(item) for each in self._written_variables for item in nested_items(each.value))
        self._saved_objects = SavedObjects([*items, *self._parameters], self._written)
        return True


def _has_variables(item: Any) -> bool:
    return not isinstance(item, Tensor) and hasattr(item, "__dict__") and may_hold_state(item)
