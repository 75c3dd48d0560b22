"""A copy of a recipe's state at one moment. It tells what extra forward passes have changed, and undoes that."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .checksums import checksum, is_on_gpu
from .encoding import is_dense
from .fingerprint import fingerprint, is_iterator
from .scopes import (
    COLLECTIONS,
    GENERATORS,
    MAX_ITEMS_SEARCHED,
    ModuleScope,
    Scope,
    get_generator_state,
    set_generator_state,
)

MAX_COPIED_BYTES = 2**26  # Outside of a module, a larger tensor or array is taken for data that nothing changes.
MISSING = object()


class Variable(NamedTuple):
    """A parameter, a buffer or an attribute of some object, a global, or a variable of a closure."""

    scope: Scope
    name: str

    def __str__(self) -> str:
        return f"{self.scope.path}.{self.name}"

    @property
    def value(self) -> Any:
        return self.scope.read().get(self.name)

    @property
    def module(self) -> nn.Module | None:
        return self.scope.module if isinstance(self.scope, ModuleScope) else None

    @property
    def is_in_state_dict(self) -> bool:
        module = self.module
        if module is None or self.name in vars(module):
            return False
        return self.name not in module._non_persistent_buffers_set


class Snapshot:
    """Tensors are copied and compared on their own device."""

    def __init__(
        self,
        scopes: Sequence[Scope],
        *,
        without: Iterable[nn.Module | Tensor] = (),
        during: ExitStack | None = None,
        only: Collection[Variable] | None = None,
    ) -> None:
        """The attributes of the modules in `without` are left out, and so are the values of the tensors in it.

        A snapshot that is needed only `during` some context copies a GPU's weights only if they are written to.
        """
        left_out = set(map(id, without))
        self.scopes = [scope for scope in scopes if id(getattr(scope, "module", None)) not in left_out]
        self.is_complete = True  # An iterator's position cannot be put back.
        self.generators: set[Variable] = set()  # The variables that hold a random generator.
        self._only = only
        self._values = self._read()
        self._modes = {scope.module: scope.module.training for scope in scopes if isinstance(scope, ModuleScope)}
        self._flags = [(each, each.requires_grad) for each in self._values.values() if isinstance(each, nn.Parameter)]

        # A variable may keep its object while that changes in place. So each such object is copied, once.
        self._mutables: dict[Variable, list[Any]] = {variable: [] for variable in self._values}
        self._copies: dict[int, Any] = {}
        aliases: list[Tensor] = []
        for variable, value in self._values.items():
            for item in nested_items(value):
                self.is_complete &= not is_iterator(item)
                if isinstance(item, GENERATORS):
                    self.generators.add(variable)
                if id(item) not in left_out and _needs_copy(item, in_module=variable.module is not None):
                    self._mutables[variable].append(item)
                    if id(item) in self._copies:
                        continue
                    if during and isinstance(item, nn.Parameter) and is_on_gpu(item):
                        aliases.append(item.detach())
                        self._copies[id(item)] = aliases[-1]
                    else:
                        self._copies[id(item)] = copy_contents(item)
        if during and aliases:
            from .copy_on_write import CopyOnWrite  # It uses private parts of torch.

            during.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled graph would hide its writes.
            during.enter_context(CopyOnWrite(aliases))

    @classmethod
    def of(cls, variables: Iterable[Variable]) -> "Snapshot":
        only = set(variables)
        return cls(list({variable.scope for variable in only}), only=only)

    @property
    def variables(self) -> Collection[Variable]:
        return self._values.keys() if self._only is None else self._only

    def changed(self) -> dict[Variable, Any]:
        """Return each variable whose value has changed, with a fingerprint of the new one."""
        current = self._read()
        changed = {}
        for variable in self._values | current:
            value = current.get(variable, MISSING)
            if self._changed_in_place(variable) or not _is_equal(value, self._values.get(variable, MISSING)):
                changed[variable] = checksum(value) if isinstance(value, nn.Parameter) else fingerprint(value)
        return changed

    def is_replaced(self, variable: Variable) -> bool:
        """Whether it now holds another object, and its old one is as it was."""
        return variable.value is not self._values.get(variable) and not self._changed_in_place(variable)

    def restore(
        self, only: Collection[Scope] | None = None, *, keep: Collection[Variable] = (), keeps_modes: bool = False
    ) -> set[Variable]:
        """Put everything back, or what belongs to the scopes in `only`. The variables in `keep` stay as they are.

        Returns those that had been changed in place.
        """
        restored = set()
        current = self._read()
        for variable in self._values | current:
            if variable in keep or (only is not None and variable.scope not in only):
                continue
            if variable not in self._values:
                variable.scope.delete(variable.name)
            elif current.get(variable, MISSING) is not self._values[variable]:
                variable.scope.write(variable.name, self._values[variable])
            for item in self._changed_in_place(variable):
                put_contents(item, self._copies[id(item)])
                restored.add(variable)
        for module, training in () if keeps_modes else self._modes.items():
            module.training = training
        for parameter, flag in () if keeps_modes else self._flags:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
        return restored

    def _read(self) -> dict[Variable, Any]:
        values = {Variable(scope, name): value for scope in self.scopes for name, value in scope.read().items()}
        return values if self._only is None else {each: values[each] for each in self._only if each in values}

    def _changed_in_place(self, variable: Variable) -> list[Any]:
        return [item for item in self._mutables.get(variable, []) if not has_contents(item, self._copies[id(item)])]


def _is_equal(value: Any, other: Any) -> bool:
    if value is other:
        return True
    if isinstance(value, Tensor) and isinstance(other, Tensor):
        return _has_same_values(value, other)
    return fingerprint(value) == fingerprint(other)


def _has_same_values(tensor: Tensor, other: Tensor) -> bool:
    if not is_dense(tensor) or not is_dense(other) or tensor.shape != other.shape:
        return False
    if tensor.device != other.device:
        return False
    if tensor.dtype == other.dtype and tensor.is_set_to(other):
        return True
    return torch.equal(tensor, other) or bool(((tensor == other) | (tensor.isnan() & other.isnan())).all())


def nested_items(value: Any, depth: int = 4) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, (dict, *COLLECTIONS)) and len(value) <= MAX_ITEMS_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested_items(item, depth - 1)


def _needs_copy(item: Any, *, in_module: bool) -> bool:
    if isinstance(item, Tensor) and not is_dense(item):
        return False
    if isinstance(item, Tensor | np.ndarray):
        return in_module or item.nbytes <= MAX_COPIED_BYTES
    return isinstance(item, (dict, *COLLECTIONS, *GENERATORS)) and not isinstance(item, tuple)


def copy_contents(item: Any) -> Any:
    if isinstance(item, dict):
        return item.copy() if type(item) is dict else dict(item.items())
    if isinstance(item, Tensor):
        return item.detach().clone()
    return get_generator_state(item) if isinstance(item, GENERATORS) else copy(item)


def has_contents(item: Any, saved: Any) -> bool:
    if isinstance(item, dict):
        values = copy_contents(item)  # A subclass's `__getitem__` may make something new each time.
        return values.keys() == saved.keys() and all(map(is_, map(values.get, saved), saved.values()))
    if isinstance(item, Tensor):
        return _has_same_values(item, saved)
    if isinstance(item, np.ndarray):
        return item.tobytes() == saved.tobytes()
    if isinstance(item, GENERATORS):
        return fingerprint(get_generator_state(item)) == fingerprint(saved)
    if isinstance(item, set):
        return item == saved
    return len(item) == len(saved) and all(now is then for now, then in zip(item, saved, strict=True))


def put_contents(item: Any, saved: Any) -> None:
    if isinstance(item, Tensor) and item.shape == saved.shape and item.is_contiguous():
        item.data.copy_(saved)
    elif isinstance(item, Tensor):
        item.data = saved.clone()
    elif isinstance(item, np.ndarray):
        item[...] = saved
    elif isinstance(item, GENERATORS):
        set_generator_state(item, saved)
    elif isinstance(item, dict):
        item.clear()
        for key, value in saved.items():  # The outputs of Hugging Face's models refuse `update`.
            item[key] = value
    elif isinstance(item, set):
        item.clear()
        item.update(saved)
    else:
        item.clear()
        item.extend(saved)
