"""Running a recipe's functions on one shard, so that it cannot matter what the same process has run before."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...batching.batch import MicroBatch
from ...batching.rng import make_key, seed_all_rngs
from ...distributed.context import DistributedContext
from ...errors import RunError
from ...invariance.batchnorm import CrossRankBatchNorm
from ...invariance.micro_batch import MicroBatchContext
from ...invariance.randomness.plain import PlainRandomness
from ...invariance.terms import Sums
from ...locations import error_location
from ...recipe import Recipe
from ...state.buffers import SavedBuffers
from .buffers import ShardBuffers

NONDETERMINISTIC_OP = re.compile(r"(.+?) does not have a deterministic implementation")


class ShardContext(MicroBatchContext):
    """BatchNorm and the random ops stay torch's own. The global generators are seeded from the shard's seed."""

    def __init__(self, recipe: Recipe, buffers: ShardBuffers, seed: int, distributed: DistributedContext) -> None:
        super().__init__(recipe, CrossRankBatchNorm(), PlainRandomness(), distributed)
        self.buffers = buffers
        self.seed = seed
        self.changed_buffers: Sums = {}  # What the latest shard made of the buffers, before they were put back.

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[Any]:
        """The backward pass belongs inside too, since it may need the buffers as the forward pass has left them."""
        # A shard may run twice, and a loss may change its batch. A fresh copy also always has the same alignment
        # in memory, which decides the order in which some kernels add.
        copy = micro_batch.with_copied_data()
        saved = SavedBuffers(self.buffers.places)
        with naming_nondeterministic_ops(), super().running(copy) as data:
            yield data
        self.changed_buffers = saved.changed()
        saved.restore()

        # Whatever comes next, such as an optimizer that adds noise, must draw the same numbers on every rank.
        seed_all_rngs(make_key(self.seed, "between shards", str(self.counters["step"])))

    @contextmanager
    def same_buffers_for_each_micro_batch(self) -> Iterator[None]:
        """`running` sees to that already."""
        yield


@contextmanager
def naming_nondeterministic_ops() -> Iterator[None]:
    """torch's own message advises turning determinism off, which --shards does not allow."""
    try:
        yield
    except RuntimeError as error:
        match = NONDETERMINISTIC_OP.search(str(error))
        if not match:
            raise
        location = error_location(error)
        where = f"{location}: " if location else ""
        raise RunError(
            f"{where}{match[1]} has no deterministic algorithm on this device, so --shards cannot keep its promise. "
            "Replace that operation, or train without --shards."
        ) from None
