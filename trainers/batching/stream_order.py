"""The order of a stream's samples, which is the same on every rank and for any number of ranks.

A divided stream takes one sample from each of its parts in turn. Each part is read by one rank only, which sends its
samples to the others. An undivided stream is one part, and every rank reads it.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import chain, count, islice, zip_longest
from typing import Any, TypeVar

from ..distributed.context import DistributedContext
from .samples import pickle_samples
from .stream import Stream
from .stream_part import StreamPart

T = TypeVar("T")

# Where a round began. In a round, each part reads one chunk. Checkpoints store it.
Bookmark = Mapping[str, Any]
START: Bookmark = {"round": 0, "position": 0, "marks": []}

_NO_SAMPLE = object()


class StreamOrder:
    """All ranks must call each method together."""

    def __init__(self, stream: Stream, num_parts: int, batch_size: int, distributed: DistributedContext) -> None:
        self.limit = stream.limit
        self.num_parts = num_parts
        self.distributed = distributed
        self.is_shared_out = num_parts > 1 and distributed.world_size > 1
        own = range(distributed.rank, num_parts, distributed.world_size) if self.is_shared_out else range(num_parts)
        self.parts = {index: stream.part(index, num_parts) for index in own}
        self.chunk_size = math.ceil(batch_size / num_parts)
        self._bookmarks = deque([START])

    def python_states(self) -> list[Any]:
        """A part may keep a generator or a count from pass to pass."""
        return self._of_all_parts(lambda part: deepcopy(part.python_state.state_dict()))

    def load_python_states(self, states: Sequence[Any]) -> None:
        for index, part in self.parts.items():
            part.python_state.load_state_dict(states[index])

    def begin(self, pass_number: int, *, always_seeds: bool = False) -> None:
        for part in self.parts.values():
            part.begin(pass_number, always_seeds=always_seeds)
        self._bookmarks = deque([START])

    def seek(self, bookmark: Bookmark, heartbeat: Callable[[], None]) -> None:
        """Go from the start of a pass to a bookmark. A part without a usable mark reads its way there."""
        for index, part in self.parts.items():
            if bookmark["marks"] and bookmark["marks"][index]:
                part.jump_to(bookmark["marks"][index])
            while part.chunks_read < bookmark["round"] and part.read(self.chunk_size):
                heartbeat()
        self._bookmarks = deque([bookmark])

    def samples(self) -> Iterator[Any]:
        """Yield the rest of the pass."""
        start = self._bookmarks[0]
        samples = chain.from_iterable(self._rounds(start))
        return islice(samples, self.limit - start["position"]) if self.limit else samples

    def bookmark_before(self, position: int) -> Bookmark:
        """Return the latest bookmark that is not past the sample at `position`, and forget the earlier ones."""
        while len(self._bookmarks) > 1 and self._bookmarks[1]["position"] <= position:
            self._bookmarks.popleft()
        return self._bookmarks[0]

    def _rounds(self, start: Bookmark) -> Iterator[list[Any]]:
        position = start["position"]
        marks = start["marks"] or [None] * self.num_parts
        for number in count(start["round"]):
            chunks, new_marks = zip(*self._of_all_parts(self._read_chunk), strict=True)
            marks = [new or old for new, old in zip(new_marks, marks, strict=True)]
            samples = chunks[0] if len(chunks) == 1 else _interleave(chunks)
            if not samples:
                return
            self._bookmarks.append({"round": number, "position": position, "marks": marks})
            position += len(samples)
            yield samples

    def _read_chunk(self, part: StreamPart) -> tuple[list[Any], Any]:
        """Return the samples, and the part's mark if it is a new one."""
        old_mark = part.mark
        samples = part.read(self.chunk_size)
        return samples, None if part.mark is old_mark else part.mark

    def _of_all_parts(self, function: Callable[[StreamPart], T]) -> list[T]:
        results = {index: function(part) for index, part in self.parts.items()}
        if self.is_shared_out:
            for rank, pickled in enumerate(self.distributed.all_gather_object(pickle_samples(results))):
                if rank != self.distributed.rank:
                    results |= pickle.loads(pickled)
        return [results[index] for index in range(self.num_parts)]


def _interleave(chunks: Sequence[list[Any]]) -> list[Any]:
    in_turn = chain.from_iterable(zip_longest(*chunks, fillvalue=_NO_SAMPLE))
    return [sample for sample in in_turn if sample is not _NO_SAMPLE]
