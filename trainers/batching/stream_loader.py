"""From an IterableDataset to this rank's share of each global batch.

Every rank gets all samples in one order, from `stream_order.py`, and collates only its own.

This is the one loader that does not go through `accelerator.prepare`. For a stream, that can deal out only batches of
one size, which the number of processes must divide, and it fills the last one with samples from the start. Its other
way, in which rank 0 reads for all, concatenates batches, and so fails on padded text.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from ..distributed.context import DistributedContext
from ..errors import RunError, StopWithError, UsageError
from ..options import Options
from ..recipe import Collate
from .batch import Batch, MicroBatchDataset, data_of
from .bursts import in_bursts
from .loader import SAME_ON_ALL_RANKS
from .nested import tensors_in
from .sampler import make_splitter, sample_keys
from .samples import copy_of_sample, rough_checksum
from .stream import Stream
from .stream_batch import CurrentSamples, StreamBatch
from .stream_order import StreamOrder
from .stream_readers import START, PassStart


class StreamLoader:
    """Has the interface of `Loader`. An epoch is one pass over the stream, unless --steps-per-epoch is given."""

    def __init__(
        self,
        stream: Stream,
        collate: Collate | None,
        split: str | None,
        options: Options,
        distributed: DistributedContext,
        *,
        training: bool,
        max_samples: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.max_samples = max_samples
        self.stream = stream
        self.options = options
        self.distributed = distributed
        self.training = training
        self.splitter = make_splitter(options.batch_size, options.accumulate, options.shards, distributed.world_size)
        self.fixed_epoch_length = options.steps_per_epoch if training else None
        self.epoch_length = self.fixed_epoch_length  # Otherwise it is known once the epoch's last batch has been read.
        self.wait_seconds = 0.0

        # Only a batch that is split is examined, or collated a second time.
        self._is_split = distributed.world_size > 1 or options.accumulate > 1 or bool(options.shards)
        self._current = CurrentSamples(makes_copies=bool(collate) and self._is_split)
        self._dataset = MicroBatchDataset(self._current, distributed.dtype, collate, split)
        self._dataset.look_for_shortcuts()
        is_divided = training or (stream.follows is not None and stream.follows.num_parts > 1)
        self.num_parts = stream.num_parts if is_divided else 1
        self._has_collated = False
        self._always_seeds = False  # A run's checkpoint may ask for that.
        self._latest: StreamBatch | None = None
        self._steps_read = 0  # Batches that have been read, over all passes.
        self._pass_number = -1
        self._pass: Iterator[StreamBatch] = iter(())
        self._pass_state: dict[str, Any] = {}
        self._recent: dict[int, StreamBatch] = {}  # From the step before the current one on, by their step.

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """Yield this rank's share of the epoch's batches. `load_state_dict` has skipped those before `start`."""
        self._apply_limit()
        if not self.fixed_epoch_length:
            has_just_begun = self._pass_number == epoch and self._latest is None
            if start == 0 and not has_just_begun:
                self._begin_pass(PassStart(epoch, self._always_seeds))
            is_over = self._latest is not None and self._latest.ends_pass
            self.epoch_length = start if is_over else None

        may_load_ahead = self.stream.may_read_ahead and not self._is_split  # Ranks would have to agree on each burst.
        may_load_ahead = may_load_ahead and self.distributed.device.type == "cpu"  # It would take a GPU's memory.
        loaded = in_bursts(self._load_batches(start), lambda each: data_of(each[1]), may_load_ahead=may_load_ahead)
        for position, ((batch, own_share, splitter), seconds) in enumerate(loaded, start=start + 1):
            self.wait_seconds = seconds
            if batch.ends_pass and not self.fixed_epoch_length:
                self.epoch_length = position
            if self.training and self._is_split:
                self.stream.examples.samples = batch.samples
            self._recent.pop(batch.step - 2, None)
            self._current.batch = batch  # A burst may have loaded later ones.
            yield own_share if splitter == self.splitter else self._own_share(batch)
            if not self._is_split:
                batch.samples.clear()

    def latest_again(self) -> Batch:
        """Collate the latest batch afresh. It and those that follow keep to `max_samples()`."""
        self._apply_limit()
        return self._own_share(self._current.batch)

    def _apply_limit(self) -> None:
        self.splitter = self.splitter.limited_to(self.max_samples())
        if self.max_samples():
            self._is_split = True
            self._current.makes_copies = bool(self._dataset.collate)

    def state_dict(self, step: int) -> dict[str, Any]:
        """The loader may already have read the batches of later steps. If the next begins a pass, that is enough."""
        batch = self._recent.get(step)
        following = self._recent.get(step + 1)
        if following and following.start == 0:
            return following.pass_state
        if batch is None:
            return self._pass_state
        return batch.pass_state | {"latest_batch": batch.description, "bookmark": batch.bookmark}

    def load_state_dict(
        self, state: Mapping[str, Any], step: int, heartbeat: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        """Go to the batch of `step`, and read it once more to see that it is the same."""
        if "pass" not in state:
            return
        self.num_parts = self.stream.num_parts = len(state["python_states"])
        self._always_seeds = state["always_seeds"]
        self._steps_read = state["first_step"]
        bookmark = state["bookmark"] if step > self._steps_read else START
        self._begin_pass(PassStart(state["pass"], self._always_seeds, state["python_states"], bookmark), heartbeat)
        if step == self._steps_read:
            return

        samples = self._order.samples()
        start = (step - 1 - self._steps_read) * self.options.batch_size
        for _ in islice(samples, start - bookmark["position"]):
            heartbeat()
        self._pass = self._cut_into_batches(samples, start)
        self._steps_read = step - 1
        if self._read_batch().description != state["latest_batch"]:
            warn(
                "The stream gave other samples this time, so the resumed run may repeat some and miss others. "
                "Make its order depend only on a seed and on `set_epoch`."
            )

    def reload(self) -> None:
        """A stream that a callback can change has no workers, and its samples cannot be read a second time."""

    def close(self) -> None:
        self._pass = iter(())
        self._order.close()

    @property
    def workers(self) -> int:
        return self._order.num_workers

    @cached_property
    def _order(self) -> StreamOrder:
        """It is made late, since a checkpoint decides the number of parts."""
        options = self.options
        workers = options.workers
        if workers is None:
            workers = self.stream.loader_workers if self.distributed.device.type == "cuda" else 0
        can_fork = sys.platform == "linux" and options.start_method != "spawn"
        workers = workers if can_fork and self.training and self.stream.may_read_ahead else 0
        return StreamOrder(self.stream, self.num_parts, options.batch_size, workers, self.distributed)

    def _begin_pass(self, start: PassStart, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._pass_state = {
            "pass": start.number,
            "first_step": self._steps_read,
            "python_states": self._order.begin(start, heartbeat),
            "always_seeds": start.always_seeds,
        }
        self._pass_number = start.number
        self._pass = self._cut_into_batches(self._order.samples(), start=0)
        self._latest = None

    def _read_batch(self) -> StreamBatch:
        if self._pass_number < 0 or (self._latest and self._latest.ends_pass):
            self._begin_pass(PassStart(self._pass_number + 1, self._always_seeds))
        try:
            batch = next(self._pass, None)
        except Exception as error:
            read = self._latest.start + self._latest.size if self._latest else 0
            error.add_note(f"This happened in the {self._dataset.split or 'given'} stream, after sample {read}.")
            raise
        if batch is None:
            raise self._empty_pass_error()
        self._latest = batch
        self._steps_read += 1
        batch.step = self._steps_read
        self._recent[batch.step] = batch
        if self._dataset.collate:
            _ = batch.description  # It is taken now, since the collate function may change the samples.
        return batch

    def _cut_into_batches(self, samples: Iterator[Any], start: int) -> Iterator[StreamBatch]:
        """Cut as `BatchBounds` does. Reading one batch ahead tells which is the last."""
        size = self.options.batch_size
        drop_last = self.training and self.options.drop_last

        def read() -> list[Any]:
            batch = list(islice(samples, size))
            return [] if drop_last and len(batch) < size else batch

        batch = read()
        while batch:
            following = read()
            if self.training and len(following) == 1 < size:
                batch += following
                following = []
            end = start + len(batch)
            bookmark = self._order.bookmark_before(start)
            yield StreamBatch(batch, len(batch), batch[-1], start, not following, bookmark, self._pass_state)
            start = end
            batch = following

    def _load_batches(self, start: int) -> Iterator[tuple[StreamBatch, Batch, object]]:
        """Yield the rest of the epoch's batches, each with this rank's share of it and the splitter that has cut it."""
        began = time.perf_counter()
        for _ in count() if self.epoch_length is None else range(start, self.epoch_length):
            seconds = time.perf_counter() - began
            batch = self._read_batch()
            self._check_on_all_ranks(batch, seconds)
            own_share = self._first_share(batch)
            if not self._is_split and not self._dataset.collate and self.distributed.device.type == "cpu":
                batch.pack(own_share[0].data)
            yield batch, own_share, self.splitter
            if batch.ends_pass and not self.fixed_epoch_length:
                return

    def _first_share(self, batch: StreamBatch) -> Batch:
        """A retry needs the samples as they were. Copies are slow, so the first batch shows whether they are needed."""
        if self._has_collated or not self._dataset.collate:
            return self._own_share(batch)
        self._has_collated = True
        untouched = copy_of_sample(batch.samples)
        own_share = self._own_share(batch)
        is_changed = rough_checksum(batch.samples) != rough_checksum(untouched)
        is_passed_on = not _memory_of(batch.samples).isdisjoint(
            _memory_of(data_of(own_share))
        )  # The loss may change it.
        self._current.makes_copies |= is_changed or is_passed_on
        batch.samples = untouched
        return own_share

    def _own_share(self, batch: StreamBatch) -> Batch:
        batch.unpack()
        self._current.batch = batch
        positions = np.arange(batch.start, batch.start + batch.size)
        keys = sample_keys(self.options.seed, self._pass_number, positions, training=self.training)
        specs = list(self.splitter.split(positions, keys))
        own_specs = specs[self.distributed.rank :: self.distributed.world_size]
        return [self._dataset.fetch(spec, self.distributed.device) for spec in own_specs]

    def _check_on_all_ranks(self, batch: StreamBatch, seconds: float) -> None:
        """The ranks must read the same samples. And outside of training, a stream has to end."""
        seems_endless = (
            not self.training and seconds > self.options.timeout and batch.start >= (self.stream.length or 0)
        )
        if self.distributed.world_size > 1 and not (self._order.is_shared_out and self.training):
            descriptions, votes = zip(
                *self.distributed.all_gather_object((batch.description, seems_endless)), strict=True
            )
            if len(set(descriptions)) > 1:
                raise RunError(f"The ranks' streams differ from about sample {batch.start} on. {SAME_ON_ALL_RANKS}")
            seems_endless = any(votes)
        if seems_endless:
            problem = (
                f"The {self._dataset.split or 'given'} stream {type(self.stream.source).__name__} has not ended after "
                f"{batch.start:,} samples and {self.options.timeout:g} s (--timeout). Make it end, as `take(1000)` or "
                "`itertools.islice` does. If it is only long, give it a `__len__` or raise --timeout."
            )
            raise StopWithError(UsageError(problem))

    def _empty_pass_error(self) -> Exception:
        name = type(self.stream.source).__name__
        if self._pass_number == 0 and self.training:
            return UsageError(f"{name} has too few samples for one batch of {self.options.batch_size}.")
        problem = f"{name} yields no samples when it is read again. Start it afresh in `__iter__`."
        return StopWithError(UsageError(problem))


def _memory_of(data: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors_in(data) if each.layout == torch.strided} - {0}
