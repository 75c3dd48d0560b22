"""From a dataset to this rank's share of each global batch, on its device."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..distributed.context import DistributedContext
from ..errors import RunError
from ..options import Options
from ..patches import without_import_of_datasets
from ..recipe import Batching
from .batch import Batch, MicroBatch, MicroBatchDataset, data_of
from .bursts import in_bursts
from .dataset_state import (
    holds_trained_weights,
    own_generators,
    reopen_inherited_files,
)
from .sampler import GlobalBatchSampler
from .workers import block_stop_signals, exit_with_parent

SAME_ON_ALL_RANKS = (
    "Every rank must get the same samples in the same order, and anyrank shares them out. Remove any split by rank, "
    "such as split_dataset_by_node, and give any generator or shuffle of your own a seed."
)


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
        self._apply_limit()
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
        self._apply_limit()
        self.sampler.seek(self.sampler.epoch, self._yielded)
        self._is_stale = True
        specs = islice(self.sampler, self.distributed.rank, None, self.distributed.world_size)
        return _next_batch((self.source.fetch(spec, self.distributed.device) for spec in specs), self.source)

    def _apply_limit(self) -> None:
        self.sampler.splitter = self.sampler.splitter.limited_to(self.max_samples())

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


def _already_collated(micro_batch: Any) -> Any:
    return micro_batch
