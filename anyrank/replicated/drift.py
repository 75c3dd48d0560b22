"""Noticing that ranks which take the same way through the script no longer compute the same."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrank.trainers.batching.rng import generator_checksums, gpu_generator
from anyrank.trainers.invariance.splitting.deferred import Deferred
from anyrank.trainers.locations import SourceLocation, user_location
from anyrank.trainers.state.encoding import is_dense

from .meetings import meetings
from .numbering import weights

MAX_ROWS = 128
MAX_NOTES = 128  # The ranks compare so many at a time, since that makes a GPU wait.
# A GPU adds in another order each time, and two machines may have different processors.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
CAUSES = (
    "Every rank runs the whole script, so something that differs between processes has got into this. `anyrank run` "
    "shares the clock, the process id and fresh seeds, but not free memory, an object's address, what another "
    "thread draws, or a variable that a dataset changes as rank 0 loads it."
)


class Note(NamedTuple):
    what: str
    location: SourceLocation | None
    values: Tensor
    tolerance: float


def generator_positions() -> tuple[int, ...]:
    generator = gpu_generator()
    return *generator_checksums(), *((generator.initial_seed(), generator.get_offset()) if generator else ())


class Drift:
    def __init__(self) -> None:
        self._notes: list[Note] = []
        self._limit = 4  # An early difference is found at once.

    def meet(self, what: str, shapes: object, value: object = None, *, with_generators: bool = True) -> list[Any]:
        """Meet, and compare what costs little to compare. Returns each rank's `value`."""
        positions = generator_positions() if with_generators else None
        answers = meetings.meet(what, (positions, shapes, value), takes_signals=True)
        all_positions, all_shapes, values = zip(*answers, strict=True)
        if len(set(all_positions)) > 1:
            self._abort("random generators", user_location())
        if len(set(all_shapes)) > 1:
            self._abort(f"shapes in {what}", user_location())
        if len(self._notes) >= self._limit:
            self._limit = min(2 * self._limit, MAX_NOTES)
            self.compare()
        return list(values)

    def note(self, what: str, tensors: Iterable[object]) -> None:
        location = user_location()
        for tensor in tensors:
            if isinstance(tensor, Tensor) and type(tensor) is not Deferred and _has_plain_values(tensor):
                self._notes.append(Note(what, location, _sample(tensor), TOLERANCES.get(tensor.dtype, 0)))

    def compare(self) -> None:
        """This is a meeting."""
        notes, self._notes = self._notes, []
        with torch._C.DisableTorchFunction(), torch.no_grad():
            own = [_to_host([note.values for note in notes]), self._weights()]
        answers = meetings.meet("a comparison of the ranks", own)
        (first_values, first_weights), *others = answers
        for values, other_weights in others:
            for note, expected, actual in zip(notes, first_values, values, strict=False):
                if _differ(expected, actual, note.tolerance):
                    self._abort(note.what, note.location)
            for number, (tolerance, expected) in first_weights.items():
                if number in other_weights and _differ(expected, other_weights[number][1], tolerance):
                    self._abort("weights", user_location())

    def _weights(self) -> dict[int, tuple[float, np.ndarray]]:
        """Return them by their numbers, since the ranks need not free an old model at the same moment."""
        alive = {number: each for number, each in weights.by_number.items() if _has_plain_values(each)}
        samples = _to_host([_sample(each) for each in alive.values()])
        pairs = zip(alive.items(), samples, strict=True)
        return {number: (TOLERANCES.get(each.dtype, 0), sample) for (number, each), sample in pairs}

    def _abort(self, what: str, location: SourceLocation | None) -> None:
        meetings.abort(f"{location or 'At its end'}: The ranks have different {what}.\n{CAUSES}")


def _has_plain_values(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0 and not tensor.is_complex()


def _sample(tensor: Tensor) -> Tensor:
    """Return the sum of each row, or of at most `MAX_ROWS` groups of them. That takes a single pass."""
    with torch._C.DisableTorchFunction():
        rows = tensor.detach() if tensor.dim() > 1 else tensor.detach().reshape(-1, 1)
        sums = rows.sum(list(range(1, rows.dim())), dtype=torch.float32 if rows.element_size() < 4 else None)
        if len(sums) > MAX_ROWS:
            sums = torch.nn.functional.pad(sums, (0, -len(sums) % MAX_ROWS)).view(-1, MAX_ROWS).sum(0)
        return sums


def _to_host(tensors: list[Tensor]) -> list[np.ndarray]:
    device = next((each.device for each in tensors if not each.is_cpu), "cpu")
    joined = torch.cat([each.to(device, torch.float64) for each in tensors]).cpu() if tensors else None
    return [] if joined is None else np.split(joined.numpy(), np.cumsum([len(each) for each in tensors])[:-1])


def _differ(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return True
    if expected.tobytes() == actual.tobytes():
        return False
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return not np.allclose(expected, actual, rtol=0, atol=tolerance * size, equal_nan=True)


drift = Drift()
