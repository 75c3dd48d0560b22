"""From a dataset to this rank's share of each global batch, on its device."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ..distributed import pickling
from ..distributed.context import DistributedContext
from ..errors import RunError
from ..options import Options
from ..patches import without_import_of_datasets
from ..recipe import Batching, Collate, sample_name
from .bursts import in_bursts
from .dataset_state import (
    holds_trained_weights,
    own_generators,
    preserve_own_generators,
    reopen_inherited_files,
    seedable_transforms,
)
from .nested import map_tensors, tensors_in
from .rng import RNGState, make_key, seed_all_rngs
from .sampler import GlobalBatchSampler, MicroBatchSpec
from .samples import collate_samples, copy_of_sample, pickle_samples
from .seeding import generators_set_aside
from .shortcuts import Shortcuts
from .workers import block_stop_signals, exit_with_parent

SAME_ON_ALL_RANKS = (
    "Every rank must get the same samples in the same order, and anyrank shares them out. Remove any split by rank, "
    "such as split_dataset_by_node, and give any generator or shuffle of your own a seed."
)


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


Batch = Sequence[MicroBatch]  # This rank's share of one global batch: a micro-batch for each accumulation step.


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


class Loader:
    """A prepared DataLoader over a `GlobalBatchSampler`."""

    def __init__(
        self,
        dataset: MicroBatchDataset,
        options: Options,
        distributed: DistributedContext,
        *,
        training: bool,
        batching: Batching,
        max_samples: Callable[[], int | None] = lambda: None,
    ) -> None:
        """`max_samples()` is the most that a micro-batch of the next pass may hold."""
        self.max_samples = max_samples
        self.source = dataset
        self.dataset = dataset.dataset
        self.distributed = distributed
        self.user_sampler = batching.sampler if training else None
        on_gpu = distributed.device.type == "cuda"
        # A forked worker cannot use CUDA, and a batch that is on the GPU already cannot be pinned.
        feeds_gpu = on_gpu and not dataset.uses_gpu()
        dataset.look_for_shortcuts()
        default_workers = min(4, distributed.cores - 1) if feeds_gpu else 0
        self.workers = default_workers if options.workers is None else options.workers
        self._is_stale = False
        self._was_reloaded = False  # Then it may change again soon, and batches that were loaded ahead would be lost.
        # How far a burst gets depends on the clock. That must not show in the samples, or make ranks wait in turn.
        depends_on_timing = holds_trained_weights(self.dataset) or own_generators(self.dataset)
        is_alone_on_cpu = distributed.world_size == 1 and not on_gpu  # On a GPU, the peak would follow the clock too.
        self._may_load_ahead = not self.workers and is_alone_on_cpu and not depends_on_timing
        self.wait_seconds = 0.0  # How long the latest batch took to arrive.
        self.sampler = GlobalBatchSampler(
            len(dataset.dataset),
            options.batch_size,
            seed=options.seed,
            training=training,
            accumulation_steps=options.accumulate,
            world_size=distributed.world_size,
            shards=options.shards,
            drop_last=training and options.drop_last,
            shuffle=batching.shuffle,
            user_sampler=self.user_sampler,
        )
        loader = DataLoader(
            dataset,
            batch_sampler=self.sampler,  # type: ignore[arg-type]
            collate_fn=_already_collated,
            generator=torch.Generator(),  # Without it, each pass would draw from the global generator.
            pin_memory=options.pin_memory and feeds_gpu,
            **_worker_kwargs(self.workers, options, batching),
        )

        # `prepare` gives each rank every Nth micro-batch of the sampler, and moves it to that rank's GPU.
        with without_import_of_datasets():
            self.prepared = distributed.accelerator.prepare(loader, device_placement=[on_gpu])

    @property
    def epoch_length(self) -> int:
        """The number of global batches in the current epoch."""
        return len(self.sampler.batch_bounds)

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """Yield this rank's share of each of the epoch's global batches, from the batch `start` on."""
        if start == 0 and len(self.dataset) != self.sampler.num_samples:
            self.sampler.resize(len(self.dataset))
        self.sampler.seek(epoch, start)
        self._require_same_order(epoch)
        self.sampler.splitter = self.sampler.splitter.limited_to(self.max_samples())
        position = start
        while position < self.epoch_length:
            self.sampler.seek(epoch, position)
            self._is_stale = False
            may_load_ahead = self._may_load_ahead and not self._was_reloaded
            for batch, seconds in in_bursts(self._batches_from(position), data_of, may_load_ahead=may_load_ahead):
                self.wait_seconds = seconds
                position += 1
                self._yielded = position - 1
                yield batch
                if self._is_stale:
                    self.prepared.end()  # Accelerate keeps a list of the passes that have not ended.
                    break

    def latest_again(self) -> Batch:
        """Load the latest batch afresh, since a loss may have changed it. It and the rest keep to `max_samples()`."""
        sampler = self.sampler
        sampler.splitter = sampler.splitter.limited_to(self.max_samples())
        sampler.seek(sampler.epoch, self._yielded)
        self._is_stale = True
        specs = islice(sampler, self.distributed.rank, None, self.distributed.world_size)
        return _next_batch((self.source.fetch(spec, self.distributed.device) for spec in specs), self.source)

    def _batches_from(self, start: int) -> Iterator[Batch]:
        micro_batches = iter(self.prepared)
        for position in range(start, self.epoch_length):
            starts_workers = self.workers and position == start
            with block_stop_signals() if starts_workers else nullcontext():
                batch = _next_batch(micro_batches, self.source)
            yield batch
        next(micro_batches, None)  # This lets Accelerate see the end of the epoch.

    def reload(self) -> None:
        """The dataset has changed. Drop the batches that were loaded ahead, and the workers' copies of it."""
        self._is_stale = True
        self._was_reloaded = True
        self.source.look_for_shortcuts()
        self.close()

    def state_dict(self, step: int) -> dict[str, Any]:
        """Without a user's sampler, the order follows from the seed, the epoch and the number of samples."""
        return self.user_sampler.state_dict() if self.user_sampler else {"samples": self.sampler.num_samples}

    def load_state_dict(self, state: Mapping[str, Any], *_unused: Any) -> None:
        if self.user_sampler and state:
            self.user_sampler.load_state_dict(state)
        elif "samples" in state:
            self.sampler.resize(state["samples"])

    def close(self) -> None:
        end_workers(self.prepared.base_dataloader)

    def _require_same_order(self, epoch: int) -> None:
        if not self.user_sampler:
            return
        checksums = self.distributed.all_gather_object(self.user_sampler.order(epoch).checksum)
        if len(set(checksums)) > 1:
            raise RunError(f"The ranks' samplers differ in epoch {epoch + 1}. {SAME_ON_ALL_RANKS}")


def _worker_kwargs(workers: int, options: Options, batching: Batching) -> dict[str, Any]:
    """Return the DataLoader's arguments that concern its worker processes."""
    if not workers:
        return {}

    default_method = "fork" if sys.platform == "linux" else "spawn"
    start_method = options.start_method or default_method
    if start_method == "spawn":
        resource_tracker.ensure_running()  # Starting it later would undo `block_stop_signals`.
    return {
        "num_workers": workers,
        "persistent_workers": options.persistent_workers,
        "multiprocessing_context": start_method,
        "worker_init_fn": partial(init_worker, users_function=batching.worker_init_fn),
    }


def end_workers(loader: Any) -> None:
    """End a DataLoader's persistent workers now, instead of whenever the garbage is collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
        loader._iterator = None


def init_worker(worker_id: int, users_function: Callable[[int], None] | None = None) -> None:
    torch.set_flush_denormal(True)  # The rank does so too, and a spawned worker would not inherit it.
    reopen_inherited_files()
    exit_with_parent()
    if users_function:
        users_function(worker_id)


def _next_batch(micro_batches: Iterator[MicroBatch], source: MicroBatchDataset) -> Batch:
    batch = [next(micro_batches)]
    while not batch[-1].sync_gradients:
        batch.append(next(micro_batches))
    return [micro_batch._replace(source=source) for micro_batch in batch]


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


def _already_collated(micro_batch: Any) -> Any:
    return micro_batch
