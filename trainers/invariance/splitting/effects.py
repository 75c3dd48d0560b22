"""What some code does besides returning a result: the state that it leaves, and the random numbers that it draws."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from ...batching.rng import generator_checksums
from ...state.snapshot import Snapshot, Variable

State = Mapping[Variable, Any]  # A fingerprint of each variable that has changed.


class Effects(NamedTuple):
    state: State
    size_logs: set[Variable]  # Those of the variables that hold nothing but a list of sizes.
    lengths: dict[Variable, int]  # How many items those hold that have nothing but Python's numbers and texts.
    generators: tuple[int, ...]
    unkeyed_draws: int
    batch_norm_calls: int

    @classmethod
    def since(cls, snapshot: Snapshot, unkeyed_draws: int, batch_norm_calls: int) -> "Effects":
        state = snapshot.changed()
        size_logs = {variable for variable in state if _is_list_of_sizes(variable)}
        leaves = {variable: tree_leaves(variable.value) for variable in state}
        lengths = {variable: len(items) for variable, items in leaves.items() if all(map(_is_number_or_text, items))}
        return cls(state, size_logs, lengths, generator_checksums(), unkeyed_draws, batch_norm_calls)

    def draws_like(self, other: "Effects") -> bool:
        """If a smaller batch draws fewer numbers, every rank would give the same ones to different samples."""
        return self.generators == other.generators and not self.unkeyed_draws and not other.unkeyed_draws

    def differing_variables(self, other: "Effects") -> list[Variable]:
        variables = {**self.state, **other.state}
        return [variable for variable in variables if self.state.get(variable) != other.state.get(variable)]

    def dependent_variables(self, first_half: "Effects", second_half: "Effects") -> list[Variable]:
        """Return those that depend on the samples or on their number. A mere log of sizes does not count."""
        by_size = [variable for variable in self.differing_variables(first_half) if variable not in self.size_logs]
        return first_half.differing_variables(second_half) + by_size

    def steady_variables(self, first_half: "Effects", second_half: "Effects") -> list[Variable]:
        others = self.size_logs.union(self.dependent_variables(first_half, second_half))
        return [variable for variable in self.state if variable not in others]


def _is_number_or_text(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _is_list_of_sizes(variable: Variable) -> bool:
    value = variable.value
    if not isinstance(value, list | set | deque):
        return False
    return all(isinstance(leaf, int | str | torch.Size) for leaf in tree_leaves(list(value)))


def rescales_its_weights(model: nn.Module) -> bool:
    """An embedding with `max_norm` changes the rows that it looks up, but only once they have grown."""
    return any(getattr(module, "max_norm", None) is not None for module in model.modules())


class SteadyState:
    """Variables that a forward pass changes alike for any samples, such as a counter or spectral norm's vectors.

    One large batch changes them once. So each piece of a batch starts from the values that the first piece had.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}

    def include(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if not isinstance(variable.module, _BatchNorm):  # Its statistics should see every piece.
                self.variables.setdefault(str(variable), variable)

    def tensor_ids(self) -> Collection[int]:
        values = [variable.value for variable in self.variables.values()]
        return {id(value) for value in values if isinstance(value, Tensor)}

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.variables.values())
