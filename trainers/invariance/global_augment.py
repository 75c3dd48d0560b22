"""An `augment` that mixes samples, such as mixup or CutMix, runs on the whole global batch.

The ranks gather their micro-batches. Each augments the whole batch with the same seed, and keeps its own rows.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..batching.loader import Batch, MicroBatch
from ..batching.nested import map_tensors
from ..distributed.context import DistributedContext
from ..errors import UsageError
from .gathered_loss import pad_to_global_batch
from .micro_batch import MicroBatchContext

Column = Tensor | Sequence[str]  # One field of a batch. Collating leaves strings, such as file names, in a list.


def augment_global_batch(batch: Batch, context: MicroBatchContext, distributed: DistributedContext) -> Batch:
    """Return this rank's micro-batches after augmenting. All ranks must call this together."""
    if batch[0].shard is not None:
        return batch  # Each shard is augmented by itself, when it runs.
    whole = context.augmented_as_a_whole(_gather(batch, distributed))
    augmented = []
    for micro_batch in batch:
        rows = range(micro_batch.offset, micro_batch.offset + len(micro_batch.keys))
        augmented.append(with_rows_of(micro_batch, whole, rows))
    return augmented


def with_rows_of(micro_batch: MicroBatch, whole: MicroBatch, rows: Sequence[int]) -> MicroBatch:
    """Give a micro-batch some rows of the augmented `whole`. A single value, such as mixup's lambda, stays as it is."""

    def select(column: Column) -> Column:
        if not has_rows(column, len(whole.keys)):
            return column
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


def _gather(batch: Batch, distributed: DistributedContext) -> MicroBatch:
    first = batch[0]
    if distributed.world_size == 1 and len(batch) == 1:
        return first

    columns_by_micro_batch = [[micro_batch.keys, *columns_of(micro_batch.data)] for micro_batch in batch]
    gathered: list[Column] = []
    for number, parts in enumerate(zip(*columns_by_micro_batch, strict=True)):
        if isinstance(parts[0], Tensor):
            gathered.append(_gather_tensor(batch, parts, f"batch's tensor {number}", distributed))
        else:
            gathered.append(_gather_strings(batch, parts, distributed))

    keys, *columns = gathered
    data = _map_columns(lambda _column: columns.pop(0), first.data)
    return first._replace(data=data, keys=keys)  # type: ignore[arg-type]


def _gather_tensor(batch: Batch, parts: Sequence[Any], name: str, distributed: DistributedContext) -> Tensor:
    """Ranks hold unequal numbers of rows. So each puts its rows among zeros, and an all-reduce adds them up."""
    total = pad_to_global_batch(torch.zeros_like(parts[0]), batch[0])
    for micro_batch, rows in zip(batch, parts, strict=True):
        if rows.shape != (len(micro_batch.keys), *total.shape[1:]):
            raise UsageError("`augment` mixes samples, so all samples must have one shape. Pad them to a fixed size.")
        if not micro_batch.is_padding:
            total[micro_batch.offset : micro_batch.offset + len(rows)] = rows
    return distributed.all_reduce_sum({name: total}, name)[name]


def _gather_strings(batch: Batch, parts: Sequence[Any], distributed: DistributedContext) -> list[str]:
    own = [(each.offset, list(part)) for each, part in zip(batch, parts, strict=True) if not each.is_padding]
    by_offset = sorted(chain.from_iterable(distributed.all_gather_object(own)))
    return [text for _, texts in by_offset for text in texts]
