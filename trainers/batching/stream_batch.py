"""One global batch of a stream. Its samples cannot be read again, so they are kept until its step is over."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

from .samples import collate_samples, copy_of_sample, rough_checksum
from .stream_readers import Bookmark

MAX_PACKED_BYTES = 2**20


@dataclass
class StreamBatch:
    samples: list[Any]  # It is emptied once nothing needs them.
    size: int
    last_sample: Any
    start: int  # The position of the first sample in its pass.
    ends_pass: bool
    bookmark: Bookmark  # Reading on from there leads to this batch.
    pass_state: dict[str, Any]  # What a checkpoint says of its pass.
    step: int = 0  # Its number among all batches that the loader has read.
    _packed: tuple[list[Tensor], TreeSpec] | None = None

    @cached_property
    def description(self) -> str:
        """A few words that are the same wherever the same batch was read."""
        return f"{self.size} {self.ends_pass} {rough_checksum(self.last_sample)}"

    def pack(self, stacked: Any) -> None:
        """Keep a copy of the `stacked` samples in their place. Many small objects keep the garbage collector busy."""
        columns, structure = tree_flatten(stacked)
        if all(isinstance(column, Tensor) and column.nbytes <= MAX_PACKED_BYTES for column in columns):
            self._packed = ([column.clone() for column in columns], structure)
            self.samples.clear()

    def unpack(self) -> None:
        if self._packed:
            columns, structure = self._packed
            self.samples += map(structure.unflatten, zip(*columns, strict=True))
            self._packed = None


class CurrentSamples:
    """The samples of one batch, by their position in the pass."""

    batch: StreamBatch

    def __init__(self, *, makes_copies: bool) -> None:
        self.makes_copies = makes_copies  # A collate function may change a sample, which the global batch needs again.

    def __getitem__(self, position: int) -> Any:
        sample = self.batch.samples[position - self.batch.start]
        return copy_of_sample(sample) if self.makes_copies else sample

    def unseeded_batch(self, positions: list[int]) -> Any:
        samples = self.batch.samples
        start = self.batch.start
        try:
            return collate_samples([samples[position - start] for position in positions])
        except Exception as error:
            error.add_note(f"This happened while collating a stream's samples {positions[0]} to {positions[-1]}.")
            raise
