"""Counting the bytes on each pretend GPU, and the lines that put them there."""

from collections import Counter

from torch import Tensor

from anyrank.checks.pretend.devices import storage_of
from anyrank.trainers.locations import SourceLocation

from .recorder import recorder

bytes_held: Counter[int] = Counter()
recent_peak: Counter[int] = Counter()  # The script may reset this one.
_bytes_by_line: Counter[tuple[int, SourceLocation | None]] = Counter()


class Allocation:
    """Lives on a tensor's storage, and so gives its bytes back when that is freed."""

    def __init__(self, gpu: int, size: int, location: SourceLocation | None) -> None:
        self.gpu = gpu
        self.size = size
        self.location = location

        line = (gpu, location)
        bytes_held[gpu] += size
        _bytes_by_line[line] += size
        recent_peak[gpu] = max(recent_peak[gpu], bytes_held[gpu])
        record = recorder.record
        record.peak_bytes[gpu] = max(record.peak_bytes.get(gpu, 0), bytes_held[gpu])
        record.peak_bytes_by_line[line] = max(record.peak_bytes_by_line.get(line, 0), _bytes_by_line[line])

    def __del__(self) -> None:
        bytes_held[self.gpu] -= self.size
        _bytes_by_line[self.gpu, self.location] -= self.size


def allocate(tensor: Tensor, gpu: int, location: SourceLocation | None) -> None:
    storage = storage_of(tensor)
    if not isinstance(storage, Tensor):  # A sparse tensor has no storage, and is not counted.
        storage.pretend_allocation = None  # The bytes of an earlier allocation are given back first.
        storage.pretend_allocation = Allocation(gpu, storage.nbytes(), location)


def made_at(tensor: Tensor) -> SourceLocation | None:
    """Return the line that computed a tensor on a GPU."""
    allocation = getattr(storage_of(tensor), "pretend_allocation", None)
    return allocation.location if allocation else None
