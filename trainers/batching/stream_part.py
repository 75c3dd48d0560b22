"""Reading a stream, or one part of it, in chunks. The same chunk has the same samples on any rank and after a resume.

The global generators are seeded before each sample, so a shuffle buffer or a random transform follows the seed. While
a pass has drawn nothing, they are seeded only once for each chunk, which is far quicker.
"""

import gc
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import partial
from itertools import islice
from types import GeneratorType
from typing import Any

from ..distributed.world import among_all_ranks
from ..patches import without_sleep_of_hugging_face_streams
from ..state.encoding import can_encode
from ..state.python_state import PythonState
from ..state.scopes import GENERATORS, get_generator_state
from ..state.snapshot import Snapshot
from .dataset_state import copy_of_dataset, own_generators, preserve_own_generators, users_scopes
from .pretend_worker import PretendWorker
from .rng import make_key, seed_all_rngs
from .samples import copy_of_sample, pickle_samples
from .seeding import DrawWatch, generators_set_aside

HEAD_SAMPLES = 16  # The dry run and the fingerprint look at so many samples before training.
MAX_COMPARED = 64  # So many samples after a mark have to come out the same.
MARKING_SHARE = 0.01  # Asking a source for its `state_dict` may take this share of the time.

Mark = dict[str, Any]  # A source's `state_dict` before one of its chunks, and where that was. Checkpoints store it.


class StreamPart:
    """Iterates over `source` exactly once for each pass, as a plain loop does. The whole stream has no `index`."""

    def __init__(
        self, source: Iterable[Any], seed: int, index: int | None = None, worker: PretendWorker | None = None
    ) -> None:
        self.source: Any = source
        self.seed = seed
        self.index = index
        self.worker = worker
        # What cannot be saved, such as an open file, needs no warning. A resumed run checks the samples themselves.
        self.python_state = PythonState(partial(users_scopes, source), warn=lambda _text: None)
        self._head: list[Any] | None = None  # It is kept while only the first samples of pass 0 have been read.
        self._has_state_dict = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._next_mark_at = 0.0
        self._samples: Iterator[Any] | None = None
        self.begin(0)

    def begin(self, pass_number: int, *, always_seeds: bool = False) -> None:
        self.chunks_read = 0
        self.mark: Mark | None = None  # The latest of this pass.
        if pass_number or self._head is None:
            self._head = None
            self._pass_number = pass_number
            self.close()
            self._position = 0
            self._draws = False
        self._draws |= always_seeds

    def close(self) -> None:
        """End the source's iterator. A generator's `finally` runs now."""
        with without_sleep_of_hugging_face_streams():
            self._samples = None

    def look_at_head(self) -> list[Any]:
        """Return the first chunk of pass 0. If that pass is the next to begin, it goes on from there."""
        self.begin(0)
        head = self.read(HEAD_SAMPLES)
        self._head = copy_of_sample(head)
        self.python_state.always_keep_changed()  # A job that resumes in a later pass has to undo this look.
        return head

    def read(self, size: int) -> list[Any]:
        """Return the next chunk, which has about `size` samples, or none if the pass is over."""
        self.chunks_read += 1
        if self._head is not None:
            head = self._head
            self._head = None
            return head
        with self._running_source():
            if self.index is None and self.chunks_read == 1:
                return [sample for _ in range(HEAD_SAMPLES) for sample in self._next_samples(1)]
            if self.index is None:
                # How far a stream is read ahead decides when it sees a callback's change, so this is stored format.
                end_of_batch = _round_up(self._position + 1, size)
                size = _round_up(end_of_batch, HEAD_SAMPLES) - self._position
            if self._has_state_dict and self._position and time.perf_counter() >= self._next_mark_at:
                return self._mark_and_read(size)
            return self._next_samples(size)

    def jump_to(self, mark: Mark) -> None:
        """Go on from a mark of this pass, if the source's `load_state_dict` really restores it. Otherwise stay.

        That is tried on a copy first. A Hugging Face stream, for one, forgets what its shuffle buffer held.
        """
        is_exact = False
        snapshot = Snapshot(users_scopes(self.source))  # The copy shares closures and globals.
        with preserve_own_generators(self.source), suppress(Exception):
            trial = StreamPart(copy_of_dataset(self.source), self.seed, self.index, self.worker)
            trial.begin(self._pass_number)
            trial._load(mark)
            with trial._running_source():
                is_exact = trial._checksums(trial._next_samples(mark["size"])) == mark["checksums"]
            trial.close()
        snapshot.restore()
        if is_exact:
            self._load(mark)

    def _load(self, mark: Mark) -> None:
        self._head = None
        self.close()
        self.chunks_read = mark["chunks_read"]
        self.mark = mark
        self._position = mark["position"]
        self._draws = mark["draws"]
        with self._running_source():
            seed_all_rngs(self._key(0))
            self._samples = self._start(deepcopy(mark["state"]))

    def _mark_and_read(self, size: int) -> list[Any]:
        started = time.perf_counter()
        mark = {"chunks_read": self.chunks_read - 1, "position": self._position, "draws": self._draws, "size": size}
        with suppress(Exception):  # Without a mark, a resumed run reads its pass again.
            mark["state"] = copy_of_sample(self.source.state_dict())
        seconds = time.perf_counter() - started

        samples = self._next_samples(size)
        started = time.perf_counter()
        with suppress(Exception):
            if samples and can_encode(mark["state"]):
                self.mark = mark | {"checksums": self._checksums(samples)}
        seconds += time.perf_counter() - started
        self._next_mark_at = started + seconds / MARKING_SHARE
        return samples

    def _checksums(self, samples: list[Any]) -> list[int]:
        """The source's own generators count too, since a rare transform may not show in one chunk."""
        generators = [*own_generators(self.source).values(), *_generators_in_frames(self._samples)]
        states = {zlib.crc32(pickle_samples(get_generator_state(generator))) for generator in generators}
        return [zlib.crc32(pickle_samples(samples[:MAX_COMPARED])), *sorted(states)]

    def _next_samples(self, count: int) -> list[Any]:
        if self._draws:
            samples = []
            for position in range(self._position, self._position + count):
                seed_all_rngs(self._key(position))
                samples += self._take(1)
        else:
            watch = DrawWatch()
            with watch.watching(self._key(self._position)):
                samples = self._take(count)
            self._draws = bool(watch.drawn)
        self._position += len(samples)
        return samples

    def _take(self, count: int) -> list[Any]:
        if self._samples is None:
            self._samples = self._start()
        samples = list(islice(self._samples, count))
        if len(samples) < count:
            self._samples = iter(())  # An iterator that is asked again might start anew.
        return samples

    def _start(self, state: Any = None) -> Iterator[Any]:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(self._pass_number)
        if state is not None:
            self.source.load_state_dict(state)
        elif self.worker:
            self.worker.begin_pass(make_key(self.seed, "stream", self._pass_number))
        return iter(self.source)

    def _key(self, position: int) -> int:
        previous = (position - 1,) if position else ()
        part = () if self.index is None else ("part", self.index)
        return make_key(self.seed, "stream", self._pass_number, *previous, *part)

    @contextmanager
    def _running_source(self) -> Iterator[None]:
        as_worker = self.worker.answering(self._pass_number) if self.worker else nullcontext()
        with generators_set_aside(), among_all_ranks(), as_worker, without_sleep_of_hugging_face_streams():
            yield


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _generators_in_frames(iterator: Any) -> Iterator[Any]:
    """Yield the random generators that a running `__iter__` holds, and those of the functions that it reads from."""
    for value in gc.get_referents(iterator) if isinstance(iterator, GeneratorType) else ():
        if isinstance(value, GENERATORS):
            yield value
        yield from _generators_in_frames(value)
