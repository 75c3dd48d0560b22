"""Cheap signs, taken in every step, that a function has begun to couple its samples.

A cue proves nothing. It makes the splitter examine the step's samples before the weights change. The cues travel in
the step's own all-reduce, so they add no wait.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ...batching.batch import MicroBatch
from ...batching.rng import generator_checksums, gpu_generator
from ..randomness.plain import PlainRandomness
from ..terms import Sums, add_to

PREFIX = "/cue "  # The slash keeps these apart from the names of a recipe's terms.
NEW_PATH = f"{PREFIX}new path"
CHANGED_BUFFER = f"{PREFIX}changed buffer"
IRREGULAR_LABELS = f"{PREFIX}irregular labels"
UNEVEN_LABELS = f"{PREFIX}uneven labels"
LABELS = f"{PREFIX}labels "
SQUARED_LABELS = f"{PREFIX}squared labels "

ALWAYS_FOLLOWED = 32  # A cue that has come up this often without cause is then followed ever more rarely.


class Cues:
    """The cues of one function."""

    def __init__(self, rng_mode: PlainRandomness) -> None:
        self.rng_mode = rng_mode
        self.sums: Sums = {}  # Those of this rank in this batch.
        self._paths: set[object] = set()
        self._times: Counter[str] = Counter()

    @contextmanager
    def watching_path(self) -> Iterator[None]:
        """Other code makes another number of autograd nodes, or draws random numbers that were not drawn before."""
        first_node = torch.autograd._get_sequence_nr()
        positions = _generator_positions()
        yield
        has_drawn = tuple(before != after for before, after in zip(positions, _generator_positions(), strict=True))
        path = (torch.autograd._get_sequence_nr() - first_node, has_drawn, len(self.rng_mode.plans))
        self._note_path(path)

    @contextmanager
    def counting_calls(self) -> Iterator[None]:
        """Without gradients there are no nodes to count. Counting the calls to torch takes a little time."""
        from .whole_batch_mode import WholeBatchMode  # It uses private parts of torch.

        with WholeBatchMode(average_over_ranks=None) as mode:
            yield
        self._note_path(mode.calls)

    def _note_path(self, path: object) -> None:
        if path not in self._paths:
            self._paths.add(path)
            self.note(NEW_PATH)

    def note(self, name: str, value: Tensor | float = 1.0) -> None:
        add_to(self.sums, {name: torch.as_tensor(value, dtype=torch.float64)})

    def note_label_counts(self, counts: list[Tensor], micro_batch: MicroBatch) -> None:
        """From these two sums, every rank can tell whether all micro-batches had equally many labels per sample."""
        for number, count in enumerate(counts if micro_batch.weight else []):
            self.note(f"{LABELS}{number}", count)
            self.note(f"{SQUARED_LABELS}{number}", count.square() / len(micro_batch.keys))

    def take_from(self, totals: dict[str, float], batch_size: int) -> set[str]:
        """Remove the cues from the sums over all ranks, and return those that should be followed."""
        self.sums = {}
        values = {name: totals.pop(name) for name in list(totals) if name.startswith(PREFIX)}
        found = {name for name in (NEW_PATH, CHANGED_BUFFER) if values.get(name)}
        found |= {name for name, total in totals.items() if math.isnan(total)}  # As a mean over no samples is.
        self._times.update(found)
        found = {name for name in found if _is_worth_following(self._times[name])}
        if values.get(IRREGULAR_LABELS):
            found.add(IRREGULAR_LABELS)
        if _has_uneven_labels(values, batch_size):
            found.add(UNEVEN_LABELS)
        return found


def _generator_positions() -> tuple[int, ...]:
    gpu = gpu_generator()
    return *generator_checksums(), gpu.get_offset() if gpu else 0


def _is_worth_following(times: int) -> bool:
    return times <= ALWAYS_FOLLOWED or times.bit_count() == 1


def _has_uneven_labels(values: Mapping[str, float], batch_size: int) -> bool:
    for name, total in values.items():
        if name.startswith(LABELS):
            squares = values[SQUARED_LABELS + name.removeprefix(LABELS)]
            if not math.isclose(squares, total**2 / batch_size, rel_tol=1e-12):  # The variance is not 0.
                return True
    return False
