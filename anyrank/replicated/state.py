"""A module's attributes that hold a row for each sample, such as a neuron's membrane or an RNN's hidden state.

A split call treats them as further arguments and further results. They then need no code of their own to be probed,
cut and joined.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from anyrank.trainers.invariance.splitting.leaves import leaves_of

State = dict[int, Any]  # By the position of the attribute. One that does not exist yet is left out.

_names: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def add_attributes(root: nn.Module, attributes: Iterable[tuple[str, str]]) -> bool:
    """Take the names of modules and of their attributes. Returns whether one of them is new."""
    is_new = False
    for path, name in attributes:
        names = _names.setdefault(root.get_submodule(path), [])
        if name not in names:
            names.append(name)
            is_new = True
    return is_new


def attributes_with_rows(root: nn.Module, counts: Sequence[int]) -> list[tuple[str, str]]:
    """Return those that look as if the script had made them for this batch, as with `model.hidden = zeros(...)`."""
    found = []
    for path, module in root.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            items = value if isinstance(value, tuple | list) else [value]
            if items and all(type(each) is Tensor and set(each.shape[:2]) & set(counts) for each in items):
                found.append((path, name))
    return found


class RowState:
    """The attributes of some modules, at the moment of one call."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.places = [(module, name) for module in modules for name in _names.get(module, ())] if _names else []
        self.leaf_count = 0  # How many of the latest result's leaves were state.

    def take(self) -> State:
        """Take the values out of their modules."""
        state = {}
        for position, (module, name) in enumerate(self.places):
            if name in module._buffers:
                state[position], module._buffers[name] = module._buffers[name], None
            elif name in vars(module):
                state[position] = vars(module).pop(name)
        return state

    def put(self, state: State) -> None:
        for position, value in state.items():
            module, name = self.places[position]
            (module._buffers if name in module._buffers else vars(module))[name] = value

    def passing_through(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that takes the state after the other arguments, and returns it before the result."""

        def forward_with_state(*args: Any, anyrank_state: State, **kwargs: Any) -> tuple[State, Any]:
            self.put(anyrank_state)
            try:
                result = forward(*args, **kwargs)
            finally:
                state = self.take()
            self.leaf_count = len(leaves_of(state))
            return state, result

        return forward_with_state
