"""The order of a stream's samples, which is the same on every rank and for any number of ranks.

A divided stream takes one sample from each of its parts in turn. Each part is read by one rank only, which sends its
samples to the others. An undivided stream is one part, and every rank reads it.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, zip_longest
from typing import Any

from ..distributed.context import DistributedContext
from .samples import pickle_samples
from .stream import Stream
from .stream_readers import START, Bookmark, Message, PartReader, PassStart, Workers

_NO_SAMPLE = object()


class StreamOrder:
    """All ranks must call each method together."""

    def __init__(
        self, stream: Stream, num_parts: int, batch_size: int, workers: int, distributed: DistributedContext
    ) -> None:
        self.limit = stream.limit
        self.num_parts = num_parts
        self.distributed = distributed
        can_send = num_parts > 1 and _can_pickle(stream.examples.samples)  # If not, every rank reads all parts.
        self.is_shared_out = can_send and distributed.world_size > 1
        own = range(distributed.rank, num_parts, distributed.world_size) if self.is_shared_out else range(num_parts)
        chunk_size = math.ceil(batch_size / num_parts)

        # Workers read ahead, which would leave a trace in a stream whose passes are cut short.
        self.num_workers = min(workers, len(own)) if can_send and not stream.limit else 0
        shares = [own[first :: self.num_workers] for first in range(self.num_workers)] or [own]
        self._readers = [PartReader(stream, share, num_parts, chunk_size) for share in shares]
        self._workers = Workers(self._readers) if self.num_workers else None
        self._messages: Iterator[Any] = iter(())
        self._bookmarks = deque([START])

    def begin(self, start: PassStart, heartbeat: Callable[[], None]) -> list[Any]:
        """Go to the start of a pass, or to its bookmark. Returns the Python state that each part began it with."""
        self._messages = (self._workers or self._readers[0]).read_pass(start)
        python_states = self._next_of_all_parts()
        for _ in start.replay_goals:
            next(self._messages)
            heartbeat()
        self._bookmarks = deque([start.bookmark])
        return python_states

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

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        elif self.num_parts > 1:
            self._readers[0].close()

    def _rounds(self, start: Bookmark) -> Iterator[list[Any]]:
        position = start["position"]
        marks = start["marks"] or [None] * self.num_parts
        for number in count(start["round"]):
            chunks, new_marks = zip(*self._next_of_all_parts(), strict=True)
            marks = [new or old for new, old in zip(new_marks, marks, strict=True)]
            samples = chunks[0] if len(chunks) == 1 else _interleave(chunks)
            if not samples:
                return
            self._bookmarks.append({"round": number, "position": position, "marks": marks})
            position += len(samples)
            yield samples

    def _next_of_all_parts(self) -> list[Any]:
        """Return each part's entry in the next message, whichever rank and worker has read it."""
        own = next(self._messages)
        entries: Message = {}
        if self.is_shared_out:
            gathered = self.distributed.all_gather_object(own if self._workers else [pickle_samples(own)])
        else:
            gathered = [own]
        if not self._workers:  # Then this rank's own message need not be unpickled.
            entries = own
            del gathered[self.distributed.rank if self.is_shared_out else 0]
        for pickled in chain.from_iterable(gathered):
            entries |= pickle.loads(pickled)
        return [entries[index] for index in range(self.num_parts)]


def _can_pickle(samples: list[Any]) -> bool:
    try:
        pickle_samples(samples)
    except Exception:
        return False
    return True


def _interleave(chunks: Sequence[list[Any]]) -> list[Any]:
    in_turn = chain.from_iterable(zip_longest(*chunks, fillvalue=_NO_SAMPLE))
    return [sample for sample in in_turn if sample is not _NO_SAMPLE]
