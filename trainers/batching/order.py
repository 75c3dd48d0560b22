"""An epoch's order of samples and its batches, in little time and memory however large the dataset is.

Training shuffles the indices by sorting a hash of each. The hashes are spread evenly, so a large dataset is sorted one
range of hashes at a time, as training gets there. A resumed run must see the same order, so it is stored format.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .rng import fold_in_array

MAX_SORTED_AT_ONCE = 2**21
HASHED_AT_ONCE = 2**15  # So many hashes stay in the CPU's cache.


def in_order(num_samples: int, start: int) -> Iterator[np.ndarray]:
    """Yield the indices from `start` on, in several pieces."""
    for first in range(start, num_samples, HASHED_AT_ONCE):
        yield np.arange(first, min(first + HASHED_AT_ONCE, num_samples), dtype=np.int64)


def shuffled(num_samples: int, key: int, start: int) -> Iterator[np.ndarray]:
    """Yield `fold_in(key, arange(num_samples)).argsort()[start:]`, in several pieces."""
    num_ranges = 1 + num_samples // MAX_SORTED_AT_ONCE
    borders = [-(2**63) + 2**64 * number // num_ranges for number in range(num_ranges + 1)]
    skipped = 0
    if start and num_ranges > 1:
        ends = _count_below(borders[1:-1], num_samples, key)
        skipped = bisect_right(ends, start)
        start -= ends[skipped - 1] if skipped else 0

    for lowest, end in pairwise(borders[skipped:]):
        found_indices = []
        found_hashes = []
        for indices in in_order(num_samples, start=0):
            hashes = fold_in_array(key, indices)
            is_inside = (hashes >= lowest) & (hashes <= end - 1)
            found_indices.append(indices[is_inside])
            found_hashes.append(hashes[is_inside])
        order = np.concatenate(found_hashes).argsort()
        yield np.concatenate(found_indices)[order[start:]]
        start = 0


def _count_below(borders: list[int], num_samples: int, key: int) -> list[int]:
    """Return how many of the hashes lie below each border."""
    counts = np.zeros(len(borders), np.int64)
    for indices in in_order(num_samples, start=0):
        counts += np.sort(fold_in_array(key, indices)).searchsorted(borders)
    return counts.tolist()


class BatchBounds(Sequence[tuple[int, int]]):
    """Where each global batch starts and stops in an epoch's order."""

    def __init__(self, num_samples: int, batch_size: int, *, training: bool, drop_last: bool) -> None:
        if drop_last:
            num_samples -= num_samples % batch_size
        self.num_samples = num_samples
        self.starts = range(0, num_samples, batch_size)
        ends_with_one_sample = len(self.starts) > 1 and num_samples % batch_size == 1
        if training and ends_with_one_sample:
            self.starts = self.starts[:-1]  # BatchNorm cannot train on a single sample, so it joins the batch before.

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, number: Any) -> Any:
        start = self.starts[number]
        is_last = start == self.starts[-1]
        return start, self.num_samples if is_last else start + self.starts.step


def count_batch_sizes(bounds: Sequence[tuple[int, int]], first_batch: int = 0) -> Counter[int]:
    """Return how many of the batches from `first_batch` on have each size."""
    if not isinstance(bounds, BatchBounds):
        return Counter(stop - start for start, stop in bounds[first_batch:])
    if first_batch >= len(bounds):
        return Counter()
    start, stop = bounds[-1]
    return Counter({bounds.starts.step: len(bounds) - first_batch - 1}) + Counter([stop - start])
