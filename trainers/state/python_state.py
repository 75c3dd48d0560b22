"""State that no `state_dict` holds, such as a counter in a plain attribute. A checkpoint keeps what has changed."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..locations import is_user_class
from .checksums import checksum
from .encoding import can_encode
from .fingerprint import fingerprint, is_iterator
from .scopes import GENERATORS, ModuleScope, Scope, get_generator_state, set_generator_state

CPU = torch.device("cpu")

Key = tuple[str, str]  # A scope's path, and the name of a variable in it.


class PythonState:
    """Make this while the objects are still as they were built. What the state dict of `model` holds is left out."""

    def __init__(
        self,
        find_scopes: Callable[[], list[Scope]],
        *,
        warn: Callable[[str], None],
        model: nn.Module | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.find_scopes = find_scopes
        self.warn = warn
        self.model = model
        self.device = device
        self._initial = {key: fingerprint for key, _, fingerprint in self._variables()}

    def state_dict(self) -> dict[Key, Any]:
        state = {}
        for key, value, current in self._variables():
            if current == self._initial.get(key) and not is_iterator(value):
                continue
            if isinstance(value, GENERATORS):
                value = get_generator_state(value)
            if can_encode(value):
                state[key] = value
            else:
                self.warn(cannot_save(".".join(key), value))
        return state

    def always_keep_changed(self) -> None:
        """What has changed by now is kept from here on, even if it gets its first value back."""
        for key in self.state_dict():
            self._initial.pop(key, None)

    def load_state_dict(self, state: Mapping[Key, Any]) -> None:
        scopes = {scope.path: scope for scope in self.find_scopes()}
        for (path, name), value in state.items():
            self._initial.pop((path, name), None)  # It has changed in this run, so every later checkpoint needs it.
            if path not in scopes:
                self.warn(f"The checkpoint holds {path}.{name}, which the recipe no longer has. It was left out.")
                continue
            current = scopes[path].read().get(name)
            scopes[path].write(name, restore_value(current, value, self.device))

    def _variables(self) -> Iterator[tuple[Key, Any, Any]]:
        """Yield each variable that the model's state dict does not hold, with its value and its fingerprint."""
        state_dict = self.model.state_dict(keep_vars=True) if self.model is not None else {}
        saved = {id(value) for value in state_dict.values() if isinstance(value, Tensor)}
        for scope in self.find_scopes():
            for name, value in scope.read().items():
                if id(value) in saved or isinstance(value, torch.device):  # A resumed run may have other devices.
                    continue
                if (
                    _is_private_to_a_library(scope, name)
                    and not isinstance(value, GENERATORS)
                    and not can_encode(value)
                ):
                    continue
                if isinstance(scope, ModuleScope) and isinstance(value, nn.Parameter):
                    # This module lies outside the model, like a teacher that a callback updates.
                    yield (scope.path, name), value, checksum(value)
                else:
                    yield (scope.path, name), value, fingerprint(value)


def _is_private_to_a_library(scope: Scope, name: str) -> bool:
    """The user can do nothing about such an attribute, like the one in which a Hugging Face model notes its mode."""
    return isinstance(scope, ModuleScope) and name.startswith("_") and not _is_set_by_user(type(scope.module), name)


def _is_set_by_user(cls: type, name: str) -> bool:
    methods = [member for base in cls.__mro__ if is_user_class(base) for member in vars(base).values()]
    return any(name in method.__code__.co_names for method in methods if isinstance(method, FunctionType))


def cannot_save(name: str, value: Any) -> str:
    return (
        f"{name} ({type(value).__name__}) cannot be saved in a checkpoint, so a resumed run starts it afresh. "
        "If it affects training, keep it as numbers, text or tensors, or in lists and dicts of those."
    )


def restore_value(current: Any, stored: Any, device: torch.device) -> Any:
    """Return the value that a variable should have. Where possible that is `current`, changed in place.

    Other variables may refer to the same object, and it may be of a subclass such as `defaultdict`.
    """
    if isinstance(current, GENERATORS):
        set_generator_state(current, stored)
        return current
    if isinstance(current, Tensor) and isinstance(stored, Tensor):
        is_replaced = current.shape != stored.shape or current.dtype != stored.dtype or current.requires_grad
        if is_replaced and not isinstance(current, nn.Parameter):
            return stored.to(current.device)
        current.data = stored.to(current.device)
        return current

    stored = tree_map_only(Tensor, lambda tensor: tensor.to(device), stored)
    if isinstance(current, list | deque) and isinstance(stored, list | deque):
        current.clear()
        current.extend(stored)
        return current
    if isinstance(current, dict | set) and isinstance(current, type(stored)):
        current.clear()
        current.update(stored)
        return current
    return stored
