"""The data order. It is a function of the seed and the epoch, and never of the number of processes.

With a global batch of 10 samples, two accumulation steps and two ranks, the batch is split like this:

    global batch         0 1 2 3 4 5 6 7 8 9
    accumulation step    0 0 0 0 0 1 1 1 1 1
    rank                 0 0 1 1 1 0 0 1 1 1

What one rank runs in one accumulation step is a micro-batch. A resumed run must see the same order, so the order
and the strings given to `make_key` are part of the stored format.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from .order import BatchBounds, count_batch_sizes, in_order, shuffled
from .rng import fold_in_array, make_key
from .user_sampler import UserSampler


class MicroBatchSpec(NamedTuple):
    """Which samples one micro-batch holds. It has all that a DataLoader worker needs, so workers keep no state."""

    indices: list[int]
    keys: list[int]  # Each sample's random key.
    is_padding: bool
    global_batch_size: int
    sync_gradients: bool  # Whether this is the last accumulation step of its global batch.
    offset: int  # The position of the first sample in the global batch.
    seed: int  # For random numbers that are drawn once for the whole accumulation step.
    shard: int | None = None  # With --shards, the number of the shard that this is.
    whole: tuple[np.ndarray, np.ndarray] | None = None  # The indices and the keys of the global batch.

    @classmethod
    def from_indices(cls, indices: Sequence[int], seed: int = 0) -> "MicroBatchSpec":
        """Describe a few samples outside of any epoch, as a global batch of their own."""
        keys = [make_key(seed, index) for index in indices]
        return cls(
            list(indices),
            keys,
            is_padding=False,
            global_batch_size=len(indices),
            sync_gradients=True,
            offset=0,
            seed=seed,
        )


class GlobalBatchSampler:
    """A batch sampler that yields the micro-batches of all ranks, in the order of the ranks.

    `accelerator.prepare` deals consecutive micro-batches out to the ranks. It neither repeats nor drops any, because
    their number is a multiple of the world size and this class has no `batch_size` attribute.
    """

    def __init__(
        self,
        num_samples: int,
        global_batch_size: int,
        *,
        seed: int,
        training: bool,
        accumulation_steps: int = 1,
        world_size: int = 1,
        shards: int | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        user_sampler: UserSampler | None = None,
    ) -> None:
        self.num_samples = num_samples
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.training = training
        self.drop_last = drop_last
        self.shuffle = shuffle
        self.user_sampler = user_sampler
        self.splitter = make_splitter(global_batch_size, accumulation_steps, shards, world_size)
        self.batch_bounds = self._bounds_for(num_samples)
        self.seek(epoch=0)

    def resize(self, num_samples: int) -> None:
        """A callback may make the dataset grow from one epoch to the next."""
        self.num_samples = num_samples
        self.batch_bounds = self._bounds_for(num_samples)

    def seek(self, epoch: int, batch: int = 0) -> None:
        """Set where the next pass starts. Accelerate would call a `set_epoch` method with its own count."""
        self.epoch = epoch
        self.first_batch = batch
        if self.user_sampler:
            order = self.user_sampler.order(epoch)
            self.batch_bounds = order.batch_bounds or self._bounds_for(len(order.indices))

    def __len__(self) -> int:
        counts = count_batch_sizes(self.batch_bounds, self.first_batch)
        steps = sum(count * self.splitter.accumulation_steps_for(size) for size, count in counts.items())
        return steps * self.splitter.world_size

    def __iter__(self) -> Iterator[MicroBatchSpec]:
        bounds = self.batch_bounds
        if self.first_batch >= len(bounds):
            return
        first_position, _ = bounds[self.first_batch]
        pieces = self._indices_and_keys(first_position)
        ahead = np.empty((2, 0), np.int64)
        for number in range(self.first_batch, len(bounds)):
            start, stop = bounds[number]
            size = stop - start
            while ahead.shape[1] < size:
                ahead = np.concatenate([ahead, next(pieces)], axis=1)
            indices, keys = ahead[:, :size]
            ahead = ahead[:, size:]
            yield from self.splitter.split(indices, keys)

    def _indices_and_keys(self, position: int) -> Iterator[np.ndarray]:
        """Yield the epoch's sample indices from `position` on, with each one's key below it, in several pieces."""
        epoch = self.epoch
        if self.user_sampler:
            pieces: Iterable[np.ndarray] = [self.user_sampler.order(epoch).indices[position:].numpy()]
        elif self.training and self.shuffle:
            pieces = shuffled(self.num_samples, make_key(self.seed, "order", epoch), position)
        else:
            pieces = in_order(self.num_samples, position)

        for indices in pieces:
            # A user's sampler may repeat an index, and each repeat should get other noise.
            counters = position + np.arange(len(indices)) if self.user_sampler else indices
            yield np.stack([indices, sample_keys(self.seed, epoch, counters, training=self.training)])

    def _bounds_for(self, num_samples: int) -> Sequence[tuple[int, int]]:
        return BatchBounds(num_samples, self.global_batch_size, training=self.training, drop_last=self.drop_last)


class BatchSplitter(NamedTuple):
    """Splits a global batch into accumulation steps, and each of those among the ranks.

    A rank that is left without a sample still has to join every all-reduce, and few networks accept an empty batch.
    So it gets a padding sample, which runs like any other and has weight 0.
    """

    usual_batch_size: int
    accumulation_steps: int
    world_size: int
    max_samples: int | None = None  # A rank cuts a larger share into micro-batches that all keep its seed.

    def split(self, indices: np.ndarray, keys: np.ndarray) -> Iterator[MicroBatchSpec]:
        """Yield the micro-batches of all ranks, in the order of the ranks."""
        size = len(indices)
        for step_rows in self._steps(size):
            cuts = self._cuts(step_rows)
            shares = [split_evenly(share, cuts) for share in split_evenly(step_rows, self.world_size)]
            for cut, share in product(range(cuts), shares):
                rows = share[cut] or step_rows[:1]  # The padding sample is a copy of the step's first.
                yield MicroBatchSpec(
                    indices=indices[rows.start : rows.stop].tolist(),
                    keys=keys[rows.start : rows.stop].tolist(),
                    is_padding=not share[cut],
                    global_batch_size=size,
                    sync_gradients=step_rows.stop == size and cut + 1 == cuts,
                    offset=rows.start,
                    seed=make_key("part", int(keys[step_rows.start])),
                    whole=(indices, keys),
                )

    def accumulation_steps_for(self, batch_size: int) -> int:
        """Return the number of micro-batches that each rank runs."""
        return sum(map(self._cuts, self._steps(batch_size)))

    def limited_to(self, max_samples: int | None) -> "BatchSplitter":
        return self._replace(max_samples=max_samples)

    def _steps(self, size: int) -> list[range]:
        return split_evenly(range(size), _number_of_parts(size, self.usual_batch_size, self.accumulation_steps))

    def _cuts(self, step_rows: range) -> int:
        return math.ceil(len(step_rows) / (self.max_samples * self.world_size)) if self.max_samples else 1


class ShardSplitter(NamedTuple):
    """Splits a global batch into the same shards on any number of ranks. Each shard is a micro-batch.

    With a global batch of 10 samples, four shards and three ranks:

        global batch    0 1 2 3 4 5 6 7 8 9
        shard           0 0 1 1 1 2 2 3 3 3
        rank            0 0 1 1 1 2 2 2 2 2

    All ranks run equally many micro-batches. So ranks 0 and 1 also run a copy of shard 0 as padding.
    """

    usual_batch_size: int
    num_shards: int
    world_size: int

    def split(self, indices: np.ndarray, keys: np.ndarray) -> Iterator[MicroBatchSpec]:
        """Yield the first micro-batch of each rank, then the second of each, and so on."""
        size = len(indices)
        rows_by_shard = self.rows_of_shards(size)
        steps = self.accumulation_steps_for(size)
        for step in range(steps):
            for own_shards in self._filled_shards_of_ranks(size):
                is_padding = step >= len(own_shards)
                shard = 0 if is_padding else own_shards[step]
                rows = rows_by_shard[shard]
                yield MicroBatchSpec(
                    indices=indices[rows.start : rows.stop].tolist(),
                    keys=keys[rows.start : rows.stop].tolist(),
                    is_padding=is_padding,
                    global_batch_size=size,
                    sync_gradients=step + 1 == steps,
                    offset=rows.start,
                    seed=make_key("shard", int(keys[rows.start])),
                    shard=shard,
                )

    def limited_to(self, _max_samples: int | None) -> "ShardSplitter":
        """Shards are never cut, since that would change the bits."""
        return self

    def rows_of_shards(self, batch_size: int) -> list[range]:
        """A short batch fills only the first shards."""
        return split_evenly(range(batch_size), _number_of_parts(batch_size, self.usual_batch_size, self.num_shards))

    def accumulation_steps_for(self, batch_size: int) -> int:
        return max(map(len, self._filled_shards_of_ranks(batch_size)))

    def _filled_shards_of_ranks(self, batch_size: int) -> list[range]:
        filled = _number_of_parts(batch_size, self.usual_batch_size, self.num_shards)
        return [range(own.start, min(own.stop, filled)) for own in shards_of_ranks(self.num_shards, self.world_size)]


def shards_of_ranks(num_shards: int, world_size: int) -> list[range]:
    return split_evenly(range(num_shards), world_size)


def make_splitter(
    batch_size: int, accumulation_steps: int, shards: int | None, world_size: int
) -> BatchSplitter | ShardSplitter:
    if shards:
        return ShardSplitter(batch_size, shards, world_size)
    return BatchSplitter(batch_size, accumulation_steps, world_size)


def _number_of_parts(batch_size: int, usual_batch_size: int, usual_parts: int) -> int:
    """A short last batch has fewer parts, so that BatchNorm gets no single sample unless the options ask so."""
    min_samples = 2 if usual_batch_size >= 2 * usual_parts else 1
    return max(1, min(usual_parts, batch_size // min_samples))


def sample_keys(seed: int, epoch: int, counters: np.ndarray, *, training: bool) -> np.ndarray:
    """Return a random key for each of the `counters`, which tell the samples of an epoch apart."""
    epoch_key = make_key(seed, "train" if training else "evaluate", epoch)
    return fold_in_array(epoch_key, counters)


def evenly_spaced(num_samples: int, count: int) -> list[int]:
    """Return at most `count` indices, evenly spaced over a dataset."""
    return sorted({number * num_samples // count for number in range(count)})


def split_evenly(rows: range, count: int) -> list[range]:
    """Split `rows` into `count` consecutive ranges, whose lengths differ by at most one."""
    bounds = [len(rows) * number // count for number in range(count + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]
