"""Batches of any size, made from a few of a dataset's samples. The longest that can be found is in each of them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anyrank.scripts.patching import wrap
from anyrank.trainers import Recipe
from anyrank.trainers.batching.batch import MicroBatchDataset
from anyrank.trainers.batching.nested import map_tensors, tensors_in
from anyrank.trainers.batching.sampler import MicroBatchSpec, evenly_spaced
from anyrank.trainers.batching.samples import copy_of_sample
from anyrank.trainers.batching.stream import Examples, Stream

from .hollow import HollowTensors
from .ledger import mark_as_on_host

# A batch repeats so many different samples, as far as they fit into so many bytes.
KEPT_SAMPLES = (64, 32, 16, 8, 4)
KEPT_BYTES = 2**24
DRY_RUN_SAMPLES = 8
# The search for the longest sample ends at the first of these limits.
MAX_SEARCHED_SAMPLES = 10_000
MAX_SEARCHED_BYTES = 2**27
MAX_SEARCH_SECONDS = 5
MAX_STREAMED_SAMPLES = 1024
ENDLESS = 2**24  # This stands for the length of a stream that has none.

load_really = MicroBatchDataset._load


class Split:
    """Loads a few samples of one dataset, each only once."""

    def __init__(self, source: MicroBatchDataset) -> None:
        self.source = MicroBatchDataset(source.dataset, source.dtype, source.collate, source.split)
        self.remark: str | None = None
        self._batches: dict[tuple[int, ...], Any] = {}

    def batch_of(self, indices: Sequence[int]) -> Any:
        key = tuple(indices)
        if key not in self._batches:
            self._batches[key] = map_tensors(mark_as_on_host, self._load(indices))
        return self._batches[key]

    @cached_property
    def kept(self) -> int:
        size = sum(tensor.nbytes for tensor in tensors_in(self._load([0, 0]))) // 2
        return next((count for count in KEPT_SAMPLES if count * size <= KEPT_BYTES), KEPT_SAMPLES[-1])

    @cached_property
    def long_samples(self) -> list[int]:
        """The indices that every batch repeats. They begin with the longest sample for each tensor of a batch."""
        dataset = self.source.dataset
        length = len(dataset.samples if isinstance(dataset, Examples) else dataset)
        usual = evenly_spaced(length, self.kept)
        may_be_padded = self.source.collate or any(map(_may_be_padded, tensors_in(self._load([0, 0]))))
        sizes = self._search(length) if may_be_padded else {}
        longest = []
        if len(set(sizes.values())) > 1:
            longest.append(max(sizes, key=lambda index: sum(sizes[index])))
            for column in zip(*sizes.values(), strict=False):
                if len(set(column)) > 1:
                    longest.append(list(sizes)[column.index(max(column))])
            shapes = [tuple(tensor.shape) for tensor in tensors_in(self._load(longest[:1]))]
            self.remark = (
                f"The {self.source.split or 'training'} samples differ in size. Every batch holds sample {longest[0]}, "
                f"the longest of the {len(sizes)} that were read, which alone gives the shape {max(shapes, key=sum)}."
            )
        return list(islice(cycle(dict.fromkeys([*longest, *usual])), self.kept))

    @cached_property
    def batch_axes(self) -> list[int | None] | None:
        """The axis along which each tensor of a batch grows. This is None if a batch grows in some other way."""
        fewer, more = map(
            tensors_in, (self._load(self.long_samples[: self.kept // 2]), self.batch_of(self.long_samples))
        )
        # A subclass, such as MONAI's MetaTensor, may keep something of each sample beside its values.
        if len(fewer) != len(more) or any(type(tensor) is not Tensor for tensor in more):
            return None
        axes: list[int | None] = []
        for small, large in zip(fewer, more, strict=True):
            grown = [axis for axis in range(large.dim()) if small.shape[axis] != large.shape[axis]]
            if [large.shape[axis] for axis in grown] not in ([], [self.kept]):
                return None
            axes.append(grown[0] if grown else None)
        return axes

    def _load(self, indices: Sequence[int]) -> Any:
        data, _ = load_really(self.source, MicroBatchSpec.from_indices(indices), None)
        return data

    def _search(self, length: int) -> dict[int, tuple[int, ...]]:
        """Return the bytes of each tensor of some samples. A random order also serves a dataset that is sorted."""
        candidates = evenly_spaced(length, MAX_SEARCHED_SAMPLES)
        order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0)).tolist()
        deadline = time.monotonic() + MAX_SEARCH_SECONDS
        sizes = {}
        total = 0
        for index in (0, length - 1, *(candidates[position] for position in order)):
            try:
                sizes[index] = tuple(map(_used_bytes, tensors_in(self._load([index]))))
            except Exception:  # A collate function that mixes samples may need two of them.
                sizes[index] = tuple(_used_bytes(tensor) // 2 for tensor in tensors_in(self._load([index, index])))
            total += sum(sizes[index])
            if total > MAX_SEARCHED_BYTES or time.monotonic() > deadline:
                break
        return sizes


def _may_be_padded(batch: Tensor) -> bool:
    """Tokens or their mask may be padded in the dataset already, and be trimmed by the loss."""
    return batch.dim() == 2 and not batch.is_floating_point() and not batch.is_complex() and batch.numel() > 0


def _used_bytes(batch: Tensor) -> int:
    """Leave out a run of equal values at either end, whichever is longer."""
    if not _may_be_padded(batch):
        return batch.nbytes
    row = batch[0]
    runs = torch.unique_consecutive(row, return_counts=True)[1].tolist()
    is_mask = len(runs) <= 2
    padding = int((row == 0).sum()) if is_mask else max(runs[0], runs[-1])
    return batch.nbytes - len(batch) * batch.element_size() * (padding if is_mask or padding > 1 else 0)


class Samples:
    """Answers in place of all of a job's datasets."""

    def __init__(self) -> None:
        self.wants_longest = False  # The dry runs get the very samples that they ask for.
        self._splits: dict[tuple[int, int], Split] = {}

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys(split.remark for split in self._splits.values() if split.remark))

    def installed(self, mode: HollowTensors) -> ExitStack:
        def load(_real: Any, source: MicroBatchDataset, spec: MicroBatchSpec, _known: Any) -> tuple[Any, None]:
            split = self._splits.setdefault((id(source.dataset), id(source.collate)), Split(source))
            with mode.on_host():
                return self._batch_of(split, spec.indices), None

        return wrap(MicroBatchDataset, "_load", load)

    def _batch_of(self, split: Split, indices: Sequence[int]) -> Any:
        size = len(indices)
        with torch._C._DisableTorchDispatch():  # The dataset's own code really runs.
            is_as_asked = not self.wants_longest and size <= DRY_RUN_SAMPLES <= split.kept
            axes = None if is_as_asked else split.batch_axes
            if not is_as_asked:
                indices = split.long_samples[: size if axes is None else None]
            batch = split.batch_of(indices)
        if axes is not None:
            return _repeated(batch, axes, split.kept, size)
        if size == len(indices):
            return batch

        # A list of images or a joined graph has no batch axis, so its collate function has to see all samples.
        with torch._C._DisableTorchDispatch():
            samples = [split.source._sample(index, key=0) for index in indices]
        repeated = list(islice(cycle(samples), size))
        spec = MicroBatchSpec.from_indices(list(islice(cycle(indices), size)))
        batch, _ = load_really(split.source, spec, dict(enumerate(map(copy_of_sample, repeated))))
        return map_tensors(mark_as_on_host, batch)


def _repeated(batch: Any, axes: list[int | None], kept: int, size: int) -> Any:
    remaining_axes = iter(axes)

    def repeat_rows(tensor: Tensor) -> Tensor:
        axis = next(remaining_axes)
        rows = torch.from_numpy(np.arange(size) % kept)
        return tensor if axis is None else tensor.index_select(axis, rows)

    def is_plain_column(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) == kept and not tensors_in(value)

    def repeat_items(value: Any) -> Any:
        return list(islice(cycle(value), size)) if is_plain_column(value) else value

    return map_tensors(repeat_rows, batch, repeat_items, is_plain_column)


class StartOfStream(Examples):
    """A stream's first samples, repeated to its length."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(list(stream.examples.samples))
        self.length = stream.length or ENDLESS
        stream.whole.begin(0)
        samples: list[Any] = []
        size = 0
        while len(samples) < MAX_STREAMED_SAMPLES and size < MAX_SEARCHED_BYTES:
            chunk = stream.whole.read(DRY_RUN_SAMPLES)
            if not chunk:
                self.length = min(self.length, len(samples))
                break
            samples += chunk
            size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(chunk))
        self.samples = samples or self.samples

    def __len__(self) -> int:
        return self.length


def without_streams(recipe: Recipe) -> Recipe:
    splits = {name: getattr(recipe, name) for name in ("train", "val", "test")}
    starts: dict[str, Any] = {name: StartOfStream(each) for name, each in splits.items() if isinstance(each, Stream)}
    return replace(recipe, **starts)
