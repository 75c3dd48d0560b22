"""How far two short runs in fp64 are apart, step by step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from anyrank.run import Run

from .compact import Sketch, largest_value
from .lockstep import SMALLEST_GRADIENT, Sketches, read_directions
from .recorder import read_weights_after
from .short_runs import Verdict, findings_of

TOLERANCE = 1e-9  # It is relative to a value's size. `_gaps` says what counts as the size of a small value.


class Gap(NamedTuple):
    """How far one gradient, weight, buffer or score differs between two runs after one step."""

    step: int
    name: str
    size: float


def compare_values(reference: Run, run: Run) -> Verdict:
    gaps = list(_gaps(reference, run))
    largest = max(gaps, key=lambda gap: gap.size)
    measure = f"largest gap {largest.size:.1e} in {largest.name}" if largest.size else "largest gap 0.0e+00"
    first = next((gap for gap in gaps if gap.size > TOLERANCE), None)
    if first is None:
        return Verdict(measure)
    if findings_of(reference, run):
        cause = "The warnings above may say why."
    else:
        cause = "Look for a result that depends on other samples: `anyrank check` finds those that five samples show."
    return Verdict(
        measure, f"the run first differs at step {first.step}, in {first.name}, by {first.size:.1e}. {cause}"
    )


def _gaps(reference: Run, run: Run) -> Iterator[Gap]:
    """Yield the gaps of each step: first those of every rank's gradients, and then those of what the step left."""
    first_sizes: dict[str, float] = {}  # The largest gradient in the first step of each phase.
    for expected_row, row in zip(reference.history, run.history, strict=True):
        step = row["step"]
        expected = read_directions(reference.folder, step)

        # Some gradients are nothing but rounding, such as that of a bias before BatchNorm, so their own size is no
        # measure for them. That can be true of a whole step, which is why the phase's first step counts too.
        size = max(map(largest_value, expected.values()), default=0.0)
        first_size = first_sizes.setdefault(row["phase"], size)
        smallest_size = SMALLEST_GRADIENT * max(size, first_size)
        for rank in range(run.summary["processes"]):
            yield from _direction_gaps(step, expected, read_directions(run.folder, step, rank), smallest_size)

        expected_values = _values_after_step(reference, expected_row)
        values = _values_after_step(run, row)
        for name in expected_values | values:
            yield Gap(step, name, _gap(expected_values.get(name), values.get(name)))


def _direction_gaps(step: int, expected: Sketches, actual: Sketches, smallest_size: float) -> Iterator[Gap]:
    """A gradient's gap is relative to its largest element, however small, since Adam scales small gradients up."""
    for name, tensor in (expected | actual).items():
        zeros = _zeros_like(tensor)  # They stand for a gradient that one of the runs does not have.
        wanted = expected.get(name, zeros)
        size = max(largest_value(wanted), smallest_size)
        yield Gap(step, name, _gap(wanted, actual.get(name, zeros), smallest_size=size))


def _zeros_like(tensor: torch.Tensor | Sketch) -> torch.Tensor | Sketch:
    if isinstance(tensor, Sketch):
        return Sketch(tensor.shape, torch.zeros_like(tensor.sums), largest=0.0)
    return torch.zeros_like(tensor)


def _values_after_step(run: Run, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return each weight and buffer in the model's order, and then each logged score."""
    scores = {name: value for name, value in row.items() if name.startswith(("train/", "val/"))}
    return read_weights_after(run.folder, row["step"]) | scores


def _gap(expected: Any, actual: Any, smallest_size: float = 1) -> float:
    """Return the largest difference between two values, relative to the first or else to `smallest_size`.

    A NaN in only one of them counts as infinite. So does any difference in what is not a number, which a module's
    extra state may hold.
    """
    if isinstance(expected, Sketch) and isinstance(actual, Sketch):
        return _gap_of_sketches(expected, actual, smallest_size)
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if expected.keys() != actual.keys():
            return math.inf
        return _gap(list(expected.values()), [actual[key] for key in expected], smallest_size)
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(expected) != len(actual):
            return math.inf
        return max((_gap(a, b, smallest_size) for a, b in zip(expected, actual, strict=True)), default=0.0)

    try:
        a = _as_tensor(expected)
        b = _as_tensor(actual)
    except (TypeError, ValueError):
        return 0.0 if type(expected) is type(actual) and expected == actual else math.inf
    if a.shape != b.shape:
        return math.inf
    differs = (a != b) & ~(a.isnan() & b.isnan())
    gaps = (a - b).abs() / a.abs().clamp(min=smallest_size)
    return float(gaps.nan_to_num(math.inf)[differs].max()) if differs.any() else 0.0


def _gap_of_sketches(expected: Sketch, actual: Sketch, size: float) -> float:
    """The gap is not relative to a sum, which may be far larger than the element that differs."""
    if expected.shape != actual.shape:
        return math.inf
    least, most = actual.gap_limits
    gap = (expected.sums - actual.sums).abs().max().clamp(least, most)
    return _gap(0.0, gap, size)


def _as_tensor(value: Any) -> torch.Tensor:
    """metrics.jsonl stores NaN as null. complex128 holds the values of every other dtype."""
    return torch.as_tensor(math.nan if value is None else value, dtype=torch.complex128).to_dense()
