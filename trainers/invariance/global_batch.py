"""Bringing the ranks' micro-batches together into the global batch, for code that needs all of its samples."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..batching.batch import Batch, MicroBatch
from ..batching.nested import map_tensors
from ..batching.sampler import MicroBatchSpec
from ..distributed.context import DistributedContext
from ..distributed.joining import among_zeros
from ..errors import UsageError
from .micro_batch import MicroBatchContext

Column = Tensor | Sequence[str]  # One field of a batch. Collating leaves strings, such as file names, in a list.


class GlobalBatch:
    """One batch in its two forms. Each is made when it is first needed, by all ranks together."""

    def __init__(
        self, own: Batch, context: MicroBatchContext, distributed: DistributedContext, *, training: bool
    ) -> None:
        self.own = own
        self.context = context
        self.distributed = distributed
        # With --shards, each shard is augmented by itself, when it runs.
        self.is_mixed = training and context.augment_mixes_samples and own[0].shard is None
        self._loaded = own
        self._pieces: Batch | None = None
        self._whole: Batch | None = None

    def pieces(self) -> Batch:
        """Return this rank's micro-batches. If `augment` mixes samples, they are cut from the augmented whole."""
        if not self.is_mixed:
            return self._loaded
        if self._pieces is None:
            (whole,) = self.whole()
            rows = [range(each.offset, each.offset + len(each.keys)) for each in self.own]
            self._pieces = [with_rows_of(each, whole, own_rows) for each, own_rows in zip(self.own, rows, strict=True)]
        return self._pieces

    def whole(self) -> Batch:
        """Return a single micro-batch with all samples. They are logged and scored on the main rank only."""
        if self._whole is None:
            whole = self._gather()
            self._whole = [self.context.augmented_as_a_whole(whole) if self.is_mixed else whole]
        return self._whole

    def has_single_samples(self) -> bool:
        return self.own[0].global_batch_size < 2 * len(self.own) * self.distributed.world_size

    def load_again(self) -> None:
        self._loaded = [each.source.fetch(_spec_of(each), self.distributed.device) for each in self.own if each.source]
        self._pieces = None
        self._whole = None

    def _gather(self) -> MicroBatch:
        first = self._loaded[0]
        world_size = self.distributed.world_size
        if world_size == 1 and len(self.own) == 1:
            return first
        assert first.whole is not None
        indices, keys = first.whole
        spec = _spec_of(first)._replace(indices=indices.tolist(), keys=keys.tolist(), offset=0, sync_gradients=True)
        spec = spec._replace(is_padding=not self.distributed.is_main)

        assert first.source
        if first.source.collate:  # It may pad or mix, so it has to see all samples.
            whole = first.source.fetch(spec, self.distributed.device, self._gather_samples())
            first.source.sends_samples = True
        elif first.source.is_tensors and self.distributed.device.type == "cpu":
            whole = first.source.fetch(spec, self.distributed.device)  # Taking rows is faster than sending them.
        else:
            columns = zip(*(columns_of(each.data) for each in self._loaded), strict=True)
            gathered = iter([self._gather_column(parts) for parts in columns])
            data = _map_columns(lambda _column: next(gathered), first.data)
            on_device = torch.from_numpy(keys.copy()).to(self.distributed.device, non_blocking=True)
            whole = first._replace(data=data, keys=on_device, indices=indices, offset=0, is_padding=spec.is_padding)
        return whole._replace(sync_gradients=True, copies=world_size)

    def _gather_samples(self) -> dict[int, Any]:
        """Return the samples that some rank has loaded already, by their position in the global batch."""
        own = [(each.offset, each.samples) for each in self._loaded if each.samples and not each.is_padding]
        samples: dict[int, Any] = {}
        for offset, pickled in chain.from_iterable(self.distributed.all_gather_object(own)):
            samples.update(enumerate(pickle.loads(pickled), offset))
        samples.pop(
            self.own[0].global_batch_size - 1, None
        )  # The collate draws on from where its loading has left off.
        return samples

    def _gather_column(self, parts: Sequence[Any]) -> Column:
        if isinstance(parts[0], Tensor):
            return gather_rows(list(zip(parts, self.own, strict=True)), self.distributed, "a batch")
        own = [(each.offset, list(part)) for part, each in zip(parts, self.own, strict=True) if not each.is_padding]
        by_offset = sorted(chain.from_iterable(self.distributed.all_gather_object(own)))
        return [text for _, texts in by_offset for text in texts]


def gather_rows(parts: Sequence[tuple[Tensor, MicroBatch]], distributed: DistributedContext, name: str) -> Tensor:
    """Return the rows of the global batch, without a gradient, given those of each of this rank's micro-batches."""
    shapes = {(rows.shape[1:], rows.dtype) for rows, _ in parts}
    if not distributed.all_agree(zlib.crc32(str(shapes).encode()) if len(shapes) == 1 else None):
        raise UsageError(f"All samples must have one shape in {name}. Pad them to a fixed size.")
    first_rows, first = parts[0]
    own = [(rows.detach(), each.offset) for rows, each in parts if not each.is_padding] or [
        (first_rows.detach()[:0], 0)
    ]
    return distributed.sum_over_ranks(name, None, among_zeros(own, first.global_batch_size))


def _spec_of(micro_batch: MicroBatch) -> MicroBatchSpec:
    assert micro_batch.whole is not None
    rows = slice(micro_batch.offset, micro_batch.offset + len(micro_batch.indices))
    indices, keys = (values[rows].tolist() for values in micro_batch.whole)
    fields = {name: getattr(micro_batch, name) for name in MicroBatchSpec._fields}
    return MicroBatchSpec(**fields | {"indices": indices, "keys": keys})


def with_rows_of(micro_batch: MicroBatch, whole: MicroBatch, rows: Sequence[int]) -> MicroBatch:
    """Give a micro-batch some rows of the augmented `whole`. A single value, such as mixup's lambda, stays as it is."""

    def select(column: Column) -> Column:
        if not has_rows(column, len(whole.keys)):
            return column
        if isinstance(column, Tensor) and isinstance(rows, range):  # An index from the host would make a GPU wait.
            return column[rows.start : rows.stop].clone()
        return column[list(rows)] if isinstance(column, Tensor) else [column[row] for row in rows]

    return micro_batch._replace(data=_map_columns(select, whole.data), is_augmented=True, rng_state=whole.rng_state)


def has_rows(column: Column, count: int) -> bool:
    if isinstance(column, Tensor):
        return column.shape[:1] == (count,)
    return len(column) == count


def columns_of(data: Any) -> list[Column]:
    columns: list[Column] = []
    _map_columns(columns.append, data)
    return columns


def _map_columns(function: Callable[[Column], Any], data: Any) -> Any:
    def on_other(value: Any) -> Any:
        return function(value) if _is_list_of_strings(value) else value

    return map_tensors(function, data, on_other, is_leaf=_is_list_of_strings)


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
