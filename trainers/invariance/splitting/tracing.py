"""Tracing a recipe's code, to find the line at which two runs of it begin to differ."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...locations import SourceLocation, user_location


class TensorSummary(NamedTuple):
    """Enough of a tensor to tell whether two others are its halves."""

    numel: int
    sum: float
    sum_of_squares: float
    tolerance: float = 0

    def has_sum(self, expected: float) -> bool:
        return abs(self.sum - expected) <= self.tolerance * math.sqrt(self.numel * self.sum_of_squares)

    def matches(self, other: "TensorSummary") -> bool:
        has_same_squares = math.isclose(self.sum_of_squares, other.sum_of_squares, rel_tol=self.tolerance)
        return self.has_sum(other.sum) and has_same_squares

    def concatenated_with(self, other: "TensorSummary") -> "TensorSummary":
        return TensorSummary(self.numel + other.numel, self.sum + other.sum, self.sum_of_squares + other.sum_of_squares)


class TracedCall(NamedTuple):
    location: SourceLocation
    function: str
    number: int  # It counts the calls to this function from this line.


class TensorTrace(TorchFunctionMode):
    """Keeps a summary of every tensor that the user's code computes, in order."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        self.summaries: dict[TracedCall, TensorSummary] = {}
        self._calls: Counter[tuple[SourceLocation, str]] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) and result else result
        name = getattr(function, "__name__", "")
        is_traced = isinstance(output, Tensor) and output.is_floating_point() and not output.is_sparse
        location = user_location() if is_traced and "empty" not in name else None
        if location:
            self._record(location, name, output)
        return result

    def _record(self, location: SourceLocation, function: str, output: Tensor) -> None:
        self._calls[location, function] += 1
        call = TracedCall(location, function, self._calls[location, function])
        values = output.detach().double().nan_to_num(posinf=0, neginf=0)
        self.summaries[call] = TensorSummary(
            values.numel(), values.sum().item(), values.square().sum().item(), self.tolerance
        )

    def first_difference(self, other: "TensorTrace") -> SourceLocation | None:
        for call, summary in self.summaries.items():
            if call in other.summaries and not summary.matches(other.summaries[call]):
                return call.location
        return None

    def first_coupling(self, first_half: "TensorTrace", second_half: "TensorTrace") -> SourceLocation | None:
        """Return the line of the first result that does not follow from those of two equal halves."""
        for call, whole in self.summaries.items():
            first = first_half.summaries.get(call)
            second = second_half.summaries.get(call)
            if first and second and not _follows_from_halves(whole, first, second):
                return call.location
        return None


def _follows_from_halves(whole: TensorSummary, first: TensorSummary, second: TensorSummary) -> bool:
    """Whether a result is the concatenation of the two halves' results, or their sum, or their mean."""
    if whole.numel == first.numel + second.numel:
        return whole.matches(first.concatenated_with(second))
    total = first.sum + second.sum
    return whole.numel == first.numel == second.numel and (whole.has_sum(total) or whole.has_sum(total / 2))
