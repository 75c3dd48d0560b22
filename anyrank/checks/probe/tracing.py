"""Tracing a recipe's code, to find the line at which two runs of it begin to differ."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyrank.trainers.locations import SourceLocation, user_location

DEFAULT_IGNORE_INDEX = -100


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


class WeightedMean(NamedTuple):
    """A cross-entropy that divides by something other than the number of its labels."""

    location: SourceLocation
    is_ignored: Tensor | None  # For each label. None if the call itself names class weights or a label to ignore.

    def weighs_samples_alike(self, num_samples: int) -> bool:
        """A language model ignores the last label of every text. Its labels may be ordered by sample or by time."""
        if self.is_ignored is None or self.is_ignored.numel() % num_samples:
            return False
        by_sample = self.is_ignored.reshape(num_samples, -1).sum(1)
        by_time = self.is_ignored.reshape(-1, num_samples)
        return len(by_sample.unique()) == 1 or bool((by_time == by_time[:, :1]).all())


class TensorTrace(TorchFunctionMode):
    """Keeps a summary of every tensor that the user's code computes, in order."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        self.summaries: dict[TracedCall, TensorSummary] = {}
        self.weighted_means: list[WeightedMean] = []
        self._calls: Counter[tuple[SourceLocation, str]] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) and result else result
        name = getattr(function, "__name__", "")
        is_traced = isinstance(output, Tensor) and output.is_floating_point() and not output.is_sparse
        location = user_location() if is_traced and "empty" not in name else None
        if location:
            self._record(location, name, output)
            if function in (F.cross_entropy, F.nll_loss):
                self._note_weighted_mean(location, *args, **kwargs)
        return result

    def _note_weighted_mean(self, location: SourceLocation, _input: Tensor, target: Tensor, **kwargs: Any) -> None:
        if kwargs["reduction"] != "mean" or target.is_floating_point():
            return
        if kwargs["weight"] is not None or kwargs["ignore_index"] != DEFAULT_IGNORE_INDEX:
            self.weighted_means.append(WeightedMean(location, None))
        elif (target == DEFAULT_IGNORE_INDEX).any():
            self.weighted_means.append(WeightedMean(location, target == DEFAULT_IGNORE_INDEX))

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

    def first_coupling(
        self, first_half: "TensorTrace", second_half: "TensorTrace", first_share: float, *, is_padded: bool
    ) -> tuple[SourceLocation | None, str]:
        """Return the line and the function of the first result that does not follow from the two halves' results.

        If all results do, the fault lies in how the last one is used, so that one is returned.
        """
        suspect: tuple[SourceLocation | None, str] = (None, "")
        for call, whole in self.summaries.items():
            suspect = (call.location, call.function)
            first = first_half.summaries.get(call)
            second = second_half.summaries.get(call)
            if first and second and not _follows_from_halves(whole, first, second, first_share, is_padded):
                break
        return suspect


def _follows_from_halves(
    whole: TensorSummary, first: TensorSummary, second: TensorSummary, first_share: float, is_padded: bool
) -> bool:
    """Whether a result is the concatenation of the two halves' results, or their sum, or their weighted mean."""
    if whole.numel == first.numel + second.numel:
        return whole.matches(first.concatenated_with(second))
    if whole.numel == first.numel == second.numel:
        mean = first_share * first.sum + (1 - first_share) * second.sum
        return whole.has_sum(first.sum + second.sum) or whole.has_sum(mean)
    return is_padded
