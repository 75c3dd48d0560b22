"""Reading a rank's parts of a stream, in its own process or in a DataLoader's workers. Both give the same samples.

A pass is a series of messages, each of which has an entry for every part. The first has the Python state with which the
pass begins. Then comes an empty one for each of `replay_goals`. Each of the others is a round, in which every part has
read one chunk. They never end, and the chunks of a part that is over are empty.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from ..patches import replacing
from .loader import end_workers, init_worker
from .samples import pickle_samples
from .stream import Stream
from .stream_part import StreamPart
from .workers import block_stop_signals

Message = dict[int, Any]
Bookmark = Mapping[str, Any]  # Where a round began, with each part's latest mark. Checkpoints store it.

START: Bookmark = {"round": 0, "position": 0, "marks": []}
ROUNDS_BETWEEN_HEARTBEATS = 10


class PassStart(NamedTuple):
    """Only a resumed pass has `python_states` and a `bookmark`."""

    number: int
    always_seeds: bool = False
    python_states: Sequence[Any] = ()
    bookmark: Bookmark = START

    @property
    def replay_goals(self) -> range:
        """The rounds at which the parts report, while they read their way to the bookmark."""
        return range(self.bookmark["round"], 0, -ROUNDS_BETWEEN_HEARTBEATS)[::-1]


class PartReader:
    """Reads the parts with the given `indices`."""

    def __init__(self, stream: Stream, indices: range, num_parts: int, chunk_size: int) -> None:
        self.stream = stream
        self.indices = indices
        self.num_parts = num_parts
        self.chunk_size = chunk_size

    @cached_property
    def parts(self) -> dict[int, StreamPart]:
        return {index: self.stream.part(index, self.num_parts) for index in self.indices}

    def read_pass(self, start: PassStart) -> Iterator[Message]:
        parts = self.parts
        for index, part in parts.items():
            if start.python_states:
                part.python_state.load_state_dict(start.python_states[index])
            part.begin(start.number, always_seeds=start.always_seeds)
        # A stream may keep a generator or a count from pass to pass. Before the first, it is as it was built.
        yield {index: deepcopy(part.python_state.state_dict()) if start.number else {} for index, part in parts.items()}

        for index, mark in enumerate(start.bookmark["marks"]):
            if mark and index in parts:
                parts[index].jump_to(mark)
        for goal in start.replay_goals:
            for part in parts.values():
                while part.chunks_read < goal:
                    part.read(self.chunk_size)
            yield {}
        while True:
            yield {index: self._read_chunk(part) for index, part in parts.items()}

    def close(self) -> None:
        for part in vars(self).get("parts", {}).values():  # They may not have been made yet.
            part.close()

    def _read_chunk(self, part: StreamPart) -> tuple[list[Any], Any]:
        """Return the samples, and the part's mark if it is a new one."""
        old_mark = part.mark
        samples = part.read(self.chunk_size)
        return samples, None if part.mark is old_mark else part.mark


class Workers(IterableDataset[bytes]):
    """Each of the `readers` gets a forked process, which lives on from one pass to the next."""

    def __init__(self, readers: Sequence[PartReader]) -> None:
        self.readers = readers
        self.loader = DataLoader(
            self,
            batch_size=None,
            num_workers=len(readers),
            persistent_workers=True,
            multiprocessing_context="fork",
            worker_init_fn=init_worker,
            generator=torch.Generator(),
        )

    def read_pass(self, start: PassStart) -> Iterator[tuple[bytes, ...]]:
        """Return the pickled messages, one of each worker at a time. The passes must follow each other."""
        self.start = start  # The workers see only the first, and count on by themselves.
        with block_stop_signals():
            messages = iter(self.loader)
        return zip(*[messages] * len(self.readers), strict=True)

    def close(self) -> None:
        end_workers(self.loader)

    def __iter__(self) -> Iterator[bytes]:
        """This runs in a worker."""
        info: Any = worker.get_worker_info()
        messages = self.readers[info.id].read_pass(self.start)
        self.start = PassStart(self.start.number + 1, self.start.always_seeds)
        while True:
            with replacing(worker, "_worker_info", None):  # Or a part would divide itself once more.
                message = next(messages)
            yield pickle_samples(message)
