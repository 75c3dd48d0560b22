"""An IterableDataset, read so that it gives the same samples on every rank and after a resume."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from ..errors import UsageError
from .samples import copy_of_sample
from .stream_part import StreamPart


class Stream:
    """A recipe's stream. `StreamPart` reads it, either whole or in the parts that `stream_division.py` finds."""

    def __init__(self, source: Iterable[Any], seed: int) -> None:
        self.source = source
        self.seed = seed
        self.limit: int | None = None  # Each pass ends after at most so many samples.
        self.whole = StreamPart(source, seed)
        self.num_parts = 1
        self.follows: Stream | None = None  # A held-out stream is read in parts only if this training stream is.
        self.loader_workers = 0  # This and the next are its DataLoader's.
        self.worker_init_fn: Callable[[int], None] | None = None
        self.may_read_ahead = False  # Whether it is known that training has no effect on its samples.
        self.make_part: Callable[[int, int], StreamPart] | None = None  # It takes an index and the number of parts.

    @property
    def length(self) -> int | None:
        """The number of samples that the source says it has."""
        try:
            length = len(self.source)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None
        return min(length, self.limit or length)

    @cached_property
    def examples(self) -> "Examples":
        """A few samples, for code that needs them by index. Looking at them takes none away from the first pass."""
        head = self.whole.look_at_head()[: self.limit]
        if not head:
            raise UsageError(f"{type(self.source).__name__} yields no samples.")
        return Examples(head)

    def part(self, index: int, count: int) -> StreamPart:
        if count == 1:
            return self.whole
        if not self.make_part:
            name = type(self.source).__name__
            raise UsageError(f"The run has read {name} in {count} parts, but now it cannot be divided.")
        return self.make_part(index, count)


class Examples:
    """A map-style dataset of some of a stream's samples: its first ones, and during training the latest batch."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return copy_of_sample(self.samples[index % len(self.samples)])  # A collate function may change it.


def indexable(dataset: Any) -> Any:
    """Return a map-style dataset itself, or a stream's examples."""
    return dataset.examples if isinstance(dataset, Stream) else dataset


def length_of(dataset: Any) -> int | None:
    return dataset.length if isinstance(dataset, Stream) else len(dataset)
