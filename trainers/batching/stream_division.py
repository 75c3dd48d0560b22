"""Dividing a training stream into parts, by its files or shards, so that the ranks can share the work of reading it.

The number of parts never depends on the number of ranks. A stream is divided only if its parts together are sure to
hold each of its samples once, and if no part depends on which others its rank reads.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..state.fingerprint import fingerprint
from ..state.snapshot import Snapshot
from .dataset_state import copy_of_dataset, own_generators, seedable_transforms, users_scopes
from .pretend_worker import PretendWorker
from .rng import seed_all_rngs
from .seeding import generators_set_aside
from .stream import Stream
from .stream_part import StreamPart

MakePart = Callable[[int, int], StreamPart]  # It takes an index and the number of parts.

DEFAULT_PARTS = 8  # Each part has its own open file and shuffle buffer, so many of them would take much memory.
PROBED_SAMPLES = 2

# The steps of a Hugging Face stream that work on each shard alone. `skip`, for one, would skip in every part.
HUGGING_FACE_STEPS = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "MappedExamplesIterable", "FilteredExamplesIterable"),
    *("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
}


def has_shards(source: Any) -> bool:
    return hasattr(source, "num_shards") and callable(getattr(source, "shard", None))


def divide(stream: Stream, parts: int | None) -> str | None:
    """Tell the stream how to make its parts, or return why it cannot be divided. The user has asked for `parts`."""
    source: Any = stream.source
    if has_shards(source):
        count = min(parts or DEFAULT_PARTS, source.num_shards)
        obstacle = "it has a single shard" if count < 2 else _obstacle_in_pipeline(source)
    else:
        # No default is safe here. Code such as `len(files) // num_workers` drops files for numbers that it never had.
        count = parts or stream.loader_workers
        obstacle = "it has no `shard` method, and its DataLoader has no workers" if count < 2 else None
    if obstacle:
        return obstacle

    snapshot = Snapshot(users_scopes(source))
    try:
        if has_shards(source):
            obstacle = _obstacle_in_parts(partial(_as_shard, source.shard, stream.seed), count, snapshot)
        else:
            obstacle = _obstacle_in_parts(partial(_as_worker, source, stream), count, snapshot)
    except Exception as error:
        obstacle = f"its parts fail ({type(error).__name__}: {error})"
    snapshot.restore()
    if obstacle:
        return obstacle

    # The parts are of the source as it is now. Reading its first samples may leave a position in it.
    stream.num_parts = count
    if has_shards(source):
        shard = cache(source.shard)
        for index in range(count):
            shard(count, index)
        stream.make_part = partial(_as_shard, shard, stream.seed)
    else:
        stream.make_part = partial(_as_worker, copy_of_dataset(source), stream)
    return None


def _as_shard(shard: Callable[[int, int], Any], seed: int, index: int, count: int) -> StreamPart:
    return StreamPart(shard(count, index), seed, index)


def _as_worker(source: Any, stream: Stream, index: int, count: int) -> StreamPart:
    """Like a DataLoader's persistent worker, the part has a copy of the stream."""
    worker = PretendWorker(copy_of_dataset(source), stream.seed, index, count)
    if stream.worker_init_fn:
        with generators_set_aside(), worker.answering(pass_number=0):
            seed_all_rngs(worker.seed)
            stream.worker_init_fn(index)
        worker.is_divided_already = bool(worker.askers)
    return StreamPart(worker.dataset, stream.seed, index, worker)


def _obstacle_in_pipeline(source: Any) -> str | None:
    """Hugging Face has no public way to list a stream's steps. One that is not known here counts as an obstacle."""
    if not isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return None
    step = getattr(source, "_ex_iterable", source)
    while step is not None:
        counts_samples = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
        if type(step).__name__ not in HUGGING_FACE_STEPS or counts_samples:
            return "one of its steps spans its shards, as `skip`, `take` and `interleave_datasets` do"
        step = getattr(step, "ex_iterable", None)
    return None


def _obstacle_in_parts(make_part: MakePart, count: int, snapshot: Snapshot) -> str | None:
    """`snapshot` is of the source, and so shows what its parts share with it."""
    first, second = make_part(0, count), make_part(1, count)
    if not _generators_of(first).isdisjoint(_generators_of(second)):
        return "its parts would share a random generator"

    head = _head_of(first)
    if first.worker:
        if not first.worker.askers or _head_of(second)[:1] == head[:1]:
            return "it does not divide its samples by `get_worker_info()`"
        for asker in first.worker.askers.values():  # A Hugging Face stream inside the user's divides itself.
            if obstacle := _obstacle_in_pipeline(asker):
                return obstacle
    if snapshot.changed() and _head_of(make_part(0, count)) != head:  # A log or a cache does no harm.
        return "its parts would share some state, such as the samples seen so far"
    return None


def _generators_of(part: StreamPart) -> set[int]:
    """Hugging Face's `shuffle` copies its generator for each pass."""
    own = [each for path, each in own_generators(part.source).items() if not path.endswith("ex_iterable.generator")]
    return set(map(id, [*own, *seedable_transforms(part.source)]))


def _head_of(part: StreamPart) -> list[Any]:
    """The parts keep their common seed here, so that their noise cannot make equal samples look different."""
    if part.worker:
        part.worker.gets_own_seed = False
    head = list(map(fingerprint, part.read(PROBED_SAMPLES)))
    part.close()
    return head
