"""From an IterableDataset to this rank's share of each global batch.

Every rank gets all samples in one order, from `stream_order.py`, and collates only its own.

This is the one loader that does not go through `accelerator.prepare`. For a stream, that can deal out only batches of
one size, which the number of processes must divide, and it fills the last one with samples from the start. Its other
way, in which rank 0 reads for all, concatenates batches, and so fails on padded text.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ..distributed.context import DistributedContext
from ..errors import RunError, StopWithError, UsageError
from ..options import Options
from ..recipe import Collate
from .loader import SAME_ON_ALL_RANKS, Batch, MicroBatchDataset
from .sampler import make_splitter, sample_keys
from .samples import copy_of_sample, rough_checksum
from .stream import Stream
from .stream_order import Bookmark, StreamOrder


@dataclass
class StreamBatch:
    samples: list[Any]
    start: int  # The position of the first sample in its pass.
    ends_pass: bool
    bookmark: Bookmark  # Reading on from there leads to this batch.

    @cached_property
    def description(self) -> str:
        """A few words that are the same wherever the same batch was read."""
        return f"{len(self.samples)} {self.ends_pass} {rough_checksum(self.samples[-1])}"


class _Copies(dict[int, Any]):
    """A sample may be collated a second time, with the global batch, and a collate function may change it."""

    def __getitem__(self, position: int) -> Any:
        return copy_of_sample(super().__getitem__(position))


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
    ) -> None:
        self.stream = stream
        self.options = options
        self.distributed = distributed
        self.training = training
        self.splitter = make_splitter(options.batch_size, options.accumulate, options.shards, distributed.world_size)
        self.fixed_epoch_length = options.steps_per_epoch if training else None
        self.epoch_length = self.fixed_epoch_length  # Otherwise it is known once the epoch's last batch has been read.
        self.wait_seconds = 0.0
        self.workers = 0

        is_split = distributed.world_size > 1 or options.accumulate > 1
        self._samples_by_position: dict[int, Any] = _Copies() if collate and is_split else {}
        self._dataset = MicroBatchDataset(self._samples_by_position, distributed.dtype, collate, split)
        self._dataset.look_for_shortcuts()
        self.num_parts = stream.num_parts if training else 1  # Predictions must come in the stream's own order.
        self._always_seeds = False  # A run's checkpoint may ask for that.
        self._latest: StreamBatch | None = None
        self._steps_read = 0  # Batches that have been read, over all passes.
        self._pass_number = -1
        self._pass: Iterator[StreamBatch] = iter(())
        self._pass_state: dict[str, Any] = {}
        self._recent: dict[int, StreamBatch] = {}  # The latest two batches, by their step.

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """Yield this rank's share of the epoch's batches. `load_state_dict` has skipped those before `start`."""
        if not self.fixed_epoch_length:
            if start == 0:
                self._begin_pass(epoch)
            is_over = self._latest is not None and self._latest.ends_pass
            self.epoch_length = start if is_over else None

        position = start
        pass_started = time.perf_counter()
        while position != self.epoch_length:
            started = time.perf_counter()
            batch = self._read_batch()
            self._check_on_all_ranks(batch, seconds=started - pass_started)
            position += 1
            if batch.ends_pass and not self.fixed_epoch_length:
                self.epoch_length = position
            own_share = self._own_share(batch)
            self.wait_seconds = time.perf_counter() - started
            yield own_share

    def state_dict(self, step: int) -> dict[str, Any]:
        """The loader may already have read the batch of the step after `step`."""
        batch = self._recent.get(step)
        return self._pass_state | ({"latest_batch": batch.description, "bookmark": batch.bookmark} if batch else {})

    def load_state_dict(
        self, state: Mapping[str, Any], step: int, heartbeat: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        """Go to the batch of `step`, and read it once more to see that it is the same."""
        if "pass" not in state:
            return
        self.num_parts = len(state["python_states"])
        self._always_seeds = state["always_seeds"]
        self._steps_read = state["first_step"]
        self._order.load_python_states(state["python_states"])
        self._begin_pass(state["pass"])
        if step == self._steps_read:
            return

        bookmark = state["bookmark"]
        self._order.seek(bookmark, heartbeat)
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
        """A stream has no workers, and its samples cannot be read a second time."""

    def close(self) -> None:
        self._pass = iter(())

    @cached_property
    def _order(self) -> StreamOrder:
        return StreamOrder(self.stream, self.num_parts, self.options.batch_size, self.distributed)

    def _begin_pass(self, pass_number: int) -> None:
        if self.training:
            self._pass_state = {
                "pass": pass_number,
                "first_step": self._steps_read,
                # Before the first pass, the stream is as it was built.
                "python_states": self._order.python_states() if pass_number else [{}] * self.num_parts,
                "always_seeds": self._always_seeds,
            }
        self._pass_number = pass_number
        self._order.begin(pass_number, always_seeds=self._always_seeds)
        self._pass = self._cut_into_batches(self._order.samples(), start=0)
        self._latest = None

    def _read_batch(self) -> StreamBatch:
        if self._pass_number < 0 or (self._latest and self._latest.ends_pass):
            self._begin_pass(self._pass_number + 1)
        try:
            batch = next(self._pass, None)
        except Exception as error:
            read = self._latest.start + len(self._latest.samples) if self._latest else 0
            error.add_note(f"This happened in the {self._dataset.split or 'given'} stream, after sample {read}.")
            raise
        if batch is None:
            raise self._empty_pass_error()
        self._latest = batch
        self._steps_read += 1
        self._recent[self._steps_read] = batch
        self._recent.pop(self._steps_read - 2, None)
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
            yield StreamBatch(batch, start, ends_pass=not following, bookmark=self._order.bookmark_before(start))
            start += len(batch)
            batch = following

    def _own_share(self, batch: StreamBatch) -> Batch:
        if self.training:
            self.stream.examples.samples = batch.samples
        positions = np.arange(batch.start, batch.start + len(batch.samples))
        keys = sample_keys(self.options.seed, self._pass_number, positions, training=self.training)
        self._samples_by_position.clear()
        self._samples_by_position.update(enumerate(batch.samples, batch.start))

        specs = list(self.splitter.split(positions, keys))
        own_specs = specs[self.distributed.rank :: self.distributed.world_size]
        return [self._dataset.fetch(spec, self.distributed.device) for spec in own_specs]

    def _check_on_all_ranks(self, batch: StreamBatch, seconds: float) -> None:
        """The ranks must read the same samples. And outside of training, a stream has to end."""
        seems_endless = (
            not self.training and seconds > self.options.timeout and batch.start >= (self.stream.length or 0)
        )
        if self.distributed.world_size > 1 and not self._order.is_shared_out:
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
