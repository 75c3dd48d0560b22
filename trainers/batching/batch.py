"""What a step learns from: micro-batches, and how one is loaded from a user's dataset."""

import io
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ..distributed import pickling
from ..recipe import Collate, sample_name
from .dataset_state import (
    preserve_own_generators,
    seedable_transforms,
)
from .nested import map_tensors, tensors_in
from .rng import RNGState, make_key, seed_all_rngs
from .sampler import MicroBatchSpec
from .samples import collate_samples, copy_of_sample, pickle_samples
from .seeding import generators_set_aside
from .shortcuts import Shortcuts


class MicroBatch(NamedTuple):
    """This rank's samples in one accumulation step. `MicroBatchSpec` explains the fields after `data`."""

    data: Any
    keys: Tensor
    indices: np.ndarray
    is_padding: bool
    global_batch_size: int
    sync_gradients: bool
    offset: int
    seed: int
    shard: int | None = None
    whole: tuple[np.ndarray, np.ndarray] | None = None
    source: "MicroBatchDataset | None" = None  # It can load this micro-batch again, or the whole global batch.
    samples: bytes | None = None  # As they were before collating, if the other ranks need them.
    copies: int = 1  # The number of ranks that run these very samples.
    is_augmented: bool = False
    rng_state: RNGState | None = None  # Where `augment` has left the global generators, if it has already run.

    @property
    def weight(self) -> int:
        """How much each of these samples counts in the loss. Every copy of a global batch backpropagates."""
        return 0 if self.is_padding and self.copies == 1 else 1

    def with_copied_data(self) -> "MicroBatch":
        """For an extra pass, since a loss may change its batch, as `batch.pop("labels")` does."""
        return self._replace(data=map_tensors(Tensor.clone, self.data))

    def to(self, device: torch.device, non_blocking: bool = False) -> "MicroBatch":
        """Accelerate calls this to move a batch. By itself, it would not look into a dataclass."""

        def move(value: Any) -> Any:
            return send_to_device(value, device, non_blocking=non_blocking)

        return self._replace(data=map_tensors(move, self.data, on_other=move), keys=move(self.keys))


Batch = list[MicroBatch]  # This rank's share of one global batch: a micro-batch for each accumulation step.


def data_of(batch: Batch) -> list[Any]:
    return [micro_batch.data for micro_batch in batch]


class MicroBatchDataset(Dataset):
    """Loads whole micro-batches from a user's dataset.

    The global generators are seeded from each sample's key, and so are MONAI's transforms. So a dataset's
    random transforms do not depend on the rank or the worker. A dataset that draws no random numbers may offer
    `unseeded_batch(indices)`, which is faster.
    """

    def __init__(
        self, dataset: Any, dtype: torch.dtype, collate: Collate | None = None, split: str | None = None
    ) -> None:
        self.dataset = dataset
        self.split = split  # Its name, for messages.
        self.dtype = dtype
        self.collate = collate
        self.is_tensors = type(dataset) is TensorDataset
        self.seedable = seedable_transforms(dataset)
        self.sends_samples = False  # Whether each rank will collate the global batch from all ranks' samples.
        self.remembered: dict[tuple[int, int], Any] | None = None  # With this, each sample is loaded only once.
        self.shortcuts: Shortcuts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle with cloudpickle, so that a spawned worker can get lambdas and a notebook's classes."""
        buffer = io.BytesIO()
        pickling.save((self.dataset, self.dtype, self.collate, self.split), buffer)
        return _unpickle_dataset, (buffer.getvalue(), bool(self.shortcuts)), {"sends_samples": self.sends_samples}

    def look_for_shortcuts(self) -> None:
        """This pays if many batches are to be loaded. Call it again when the dataset has changed."""
        self.shortcuts = Shortcuts(self.dataset, has_collate=bool(self.collate))

    def fetch(self, spec: MicroBatchSpec, device: torch.device, known: Mapping[int, Any] | None = None) -> MicroBatch:
        """Load one micro-batch without a DataLoader. `known` has samples that are loaded already, by their position."""
        return self.__getitems__(spec, known).to(device)._replace(source=self)

    def uses_gpu(self) -> bool:
        """Whether loading the first sample allocates memory on a GPU, or gives a tensor that lies there."""

        def count_allocations() -> int:
            return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

        before = count_allocations()
        tensors = []
        with preserve_own_generators(self.dataset), suppress(Exception):  # Training meets any error again.
            tensors = tensors_in(self.__getitems__(MicroBatchSpec.from_indices([0, 0])).data)
        return count_allocations() > before or any(tensor.is_cuda for tensor in tensors)

    def __getitems__(self, spec: MicroBatchSpec, known: Mapping[int, Any] | None = None) -> MicroBatch:
        data, samples = self._load(spec, known)
        if self.dtype == torch.float64:
            data = map_tensors(_to_double, data)
        return MicroBatch(
            data=data,
            keys=torch.from_numpy(np.array(spec.keys)),
            indices=np.array(spec.indices),
            is_padding=spec.is_padding,
            global_batch_size=spec.global_batch_size,
            sync_gradients=spec.sync_gradients,
            offset=spec.offset,
            seed=spec.seed,
            shard=spec.shard,
            whole=spec.whole,
            samples=samples,
        )

    def _load(self, spec: MicroBatchSpec, known: Mapping[int, Any] | None) -> tuple[Any, bytes | None]:
        """Return the collated data, and perhaps the pickled samples."""
        if self.is_tensors and not self.collate:
            indices = np.array(spec.indices)
            return tuple(_take_rows(tensor, indices) for tensor in self.dataset.tensors), None
        if hasattr(self.dataset, "unseeded_batch") and not self.collate:
            return self.dataset.unseeded_batch(spec.indices), None

        collate = self.collate or collate_samples
        pickled = None
        with generators_set_aside():
            samples = self._samples(spec, known)
            if self.sends_samples and self.collate and known is None and len(samples) == len(spec.indices):
                with suppress(Exception):  # Then each rank loads all samples by itself.
                    pickled = pickle_samples(samples)
            try:
                return collate(samples), pickled
            except Exception as error:
                error.add_note(f"This happened while collating {self._describe(spec.indices)}.")
                raise

    def _samples(self, spec: MicroBatchSpec, known: Mapping[int, Any] | None) -> list[Any]:
        shortcuts = None if known else self.shortcuts
        samples = shortcuts.load(spec) if shortcuts else None
        if samples is not None:
            return samples

        started = time.perf_counter()
        samples = []
        for position, (index, key) in enumerate(zip(spec.indices, spec.keys, strict=True)):
            samples.append(known[position] if known and position in known else self._sample(index, key))
        if shortcuts:
            shortcuts.test(spec, samples, seconds=time.perf_counter() - started)
        return samples

    def _sample(self, index: int, key: int) -> Any:
        if self.remembered is None:
            return self._read(index, key)
        if (index, key) not in self.remembered:
            self.remembered[index, key] = self._read(index, key)
        seed_all_rngs(key)
        return copy_of_sample(self.remembered[index, key])

    def _read(self, index: int, key: int) -> Any:
        seed_all_rngs(key)
        for number, transform in enumerate(self.seedable):
            transform.set_random_state(seed=make_key(key, number) % 2**31)
        try:
            return self.dataset[index]
        except Exception as error:
            error.add_note(f"This happened while loading {self._describe([index])}.")
            raise

    def _describe(self, indices: Sequence[int]) -> str:
        names = list(map(str, indices))
        with suppress(Exception):
            names = [sample_name(self.dataset, index) for index in indices]
        samples = f"sample {names[0]}" if len(names) == 1 else f"the samples {', '.join(names)}"
        return f"{samples} of the {self.split} split" if self.split else samples


def _take_rows(tensor: Tensor, indices: np.ndarray) -> Tensor:
    """`index_select` is twice as fast as indexing, but takes no negative index and does not keep channels_last."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu and tensor.is_contiguous()
    if is_plain and indices.min() >= 0:
        return tensor.index_select(0, torch.from_numpy(indices))
    return tensor[indices.tolist()]


def _to_double(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _unpickle_dataset(pickled: bytes, has_shortcuts: bool) -> MicroBatchDataset:
    dataset = MicroBatchDataset(*pickling.load(io.BytesIO(pickled)))
    if has_shortcuts:
        dataset.look_for_shortcuts()
    return dataset
