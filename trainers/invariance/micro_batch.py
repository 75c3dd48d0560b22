"""Running a recipe's functions on one micro-batch, as if the other ranks' samples were there too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..batching.loader import MicroBatch
from ..batching.rng import fold_in, seed_global_rngs
from ..distributed.collective_log import CollectiveLog
from ..distributed.context import DistributedContext
from ..recipe import Recipe, RecipeFunction
from .batchnorm import CrossRankBatchNorm
from .random_ops import PerSampleRNGMode


class MicroBatchContext:
    """Tells BatchNorm and the random ops which micro-batch is running, and augments it."""

    micro_batch: MicroBatch  # The one that is running now.

    def __init__(
        self,
        recipe: Recipe,
        batch_norm: CrossRankBatchNorm,
        rng_mode: PerSampleRNGMode,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.model = recipe.model
        self.batch_norm = batch_norm
        self.rng_mode = rng_mode
        self.augment = RecipeFunction(recipe.augment) if recipe.augment else None

        # With one seed, all ranks agree on what they draw once for a whole batch. But if a per-sample draw could
        # not be taken from the keys, one seed would repeat the same noise on every rank.
        self.seed_offset = distributed.rank if distributed and rng_mode.unkeyed_ops else 0
        self.collectives = distributed.collectives if distributed else CollectiveLog()

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[Any]:
        """Yield the data that the model should see."""
        self.micro_batch = micro_batch
        self.batch_norm.is_padding = micro_batch.is_padding

        seed = micro_batch.seed + self.seed_offset
        seed_global_rngs(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed % 2**63)

        with self.collectives.forward_pass(), self.rng_mode.using_keys(micro_batch.keys):
            if self.augment and self.model.training:
                augment_keys = fold_in(micro_batch.keys, 1)  # These differ from the keys that the loss gets.
                yield self.augment(micro_batch.data, keys=augment_keys)
            else:
                yield micro_batch.data

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give plain BatchNorm and plain random ops to code that already sees the whole global batch."""
        keys = self.rng_mode.keys
        self.rng_mode.keys = None
        self.batch_norm.enabled = False
        try:
            yield
        finally:
            self.rng_mode.keys = keys
            self.batch_norm.enabled = True
