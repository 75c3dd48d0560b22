"""Dividing a training stream into parts, by its files or shards, so that the ranks can share the work of reading it.

The number of parts never depends on the number of ranks. A stream is divided only if its parts together are sure to
hold each of its samples once, and if no part depends on which others its rank reads.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch.utils.data._utils import worker  # `get_worker_info` has no public counterpart that sets its answer.

from ..patches import replacing
from ..state.fingerprint import fingerprint
from .dataset_state import copy_of_dataset, own_generators, preserve_own_generators
from .rng import make_key, seed_all_rngs
from .seeding import generators_set_aside
from .stream import Stream
from .stream_part import StreamPart

DEFAULT_PARTS = 8  # Each part has its own open file and shuffle buffer, so many of them would take much memory.
PROBED_SAMPLES = 2

# The steps of a Hugging Face stream that work on each shard alone. `skip`, for one, would skip in every part.
HUGGING_FACE_STEPS = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "MappedExamplesIterable", "FilteredExamplesIterable"),
    *("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
}


def divide(stream: Stream, parts: int | None, worker_init_fn: Any) -> str | None:
    """Tell the stream how to make its parts, or return why it cannot be divided. The user has asked for `parts`."""
    source: Any = stream.source
    if hasattr(source, "num_shards") and callable(getattr(source, "shard", None)):
        count = min(parts or DEFAULT_PARTS, source.num_shards)
        obstacle = "it has a single shard" if count < 2 else _obstacle_in_pipeline(source)
        if obstacle:
            return obstacle
        shard = cache(source.shard)
        for index in range(count):  # Reading the first samples may leave a position in the source.
            shard(count, index)
        make_part = partial(_as_shard, shard, stream.seed)
    else:
        # No default is safe here. Code such as `len(files) // num_workers` drops files for numbers that it never had.
        count = parts or stream.loader_workers
        if count < 2:
            return "it has no `shard` method, and its DataLoader has no workers"
        try:
            make_part = partial(_as_worker, copy_of_dataset(source), stream.seed, worker_init_fn)
            with preserve_own_generators(source):
                obstacle = _obstacle_in_workers(make_part, count)
        except Exception as error:
            return f"a copy of it fails as a worker ({type(error).__name__}: {error})"
        if obstacle:
            return obstacle

    stream.make_part = make_part
    stream.num_parts = count
    return None


def _as_shard(shard: Callable[[int, int], Any], seed: int, index: int, count: int) -> StreamPart:
    return StreamPart(shard(count, index), seed, index)


def _obstacle_in_pipeline(source: Any) -> str | None:
    """Hugging Face has no public way to list a stream's steps. One that is not known here counts as an obstacle."""
    if not isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return None
    step = getattr(source, "_ex_iterable", source)
    while step is not None:
        counts_samples = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
        if type(step).__name__ not in HUGGING_FACE_STEPS or counts_samples:
            return "one of its steps spans its shards, as `skip`, `take` and `interleave_datasets` do"
        held = {name: value for name, value in vars(step).items() if not name.startswith("_")}
        if own_generators(
            held | {"generator": None, "ex_iterable": None}
        ):  # That of `shuffle` is copied for each pass.
            return "one of its functions has a random generator of its own, which its parts would share"
        step = getattr(step, "ex_iterable", None)
    return None


class _Worker:
    """What `get_worker_info()` returns while a part is read. It notes who asks for `num_workers`."""

    def __init__(self, dataset: Any, run_seed: int, index: int, count: int) -> None:
        self.dataset = dataset
        self.id = index
        self.seed = 0
        self.askers: dict[type, Any] = {}  # The latest object of each class.
        self._run_seed = run_seed
        self._count = count

    @property
    def num_workers(self) -> int:
        asker = sys._getframe(1).f_locals.get("self")
        self.askers[type(asker)] = asker
        return self._count

    @contextmanager
    def __call__(self, pass_number: int) -> Iterator[None]:
        self.seed = make_key(self._run_seed, "worker", pass_number) % 2**62 + self.id
        with replacing(worker, "_worker_info", self):
            yield


def _as_worker(unread: Any, seed: int, worker_init_fn: Any, index: int, count: int) -> StreamPart:
    """Like a DataLoader's persistent worker, the part has a copy of the stream."""
    info = _Worker(copy_of_dataset(unread), seed, index, count)
    if worker_init_fn:
        with generators_set_aside(), info(0):
            seed_all_rngs(info.seed)
            worker_init_fn(index)
    return StreamPart(info.dataset, seed, index, info)


def _obstacle_in_workers(make_part: Callable[[int, int], Any], count: int) -> str | None:
    parts = [make_part(index, count) for index in (0, 1, 0)]
    first, second, first_again = ([fingerprint(each) for each in part.read(PROBED_SAMPLES)] for part in parts)
    askers = parts[0].around_reading.askers.values()  # A Hugging Face stream inside the user's divides itself.
    if not askers or first[:1] == second[:1]:
        return "it does not divide its samples by `get_worker_info()`"
    if first != first_again:
        return "its workers would share some state, such as a global random generator"
    return next(filter(None, map(_obstacle_in_pipeline, askers)), None)
