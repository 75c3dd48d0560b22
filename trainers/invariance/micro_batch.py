"""Running a recipe's functions on one micro-batch, as if the other ranks' samples were there too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ..batching.batch import MicroBatch
from ..batching.rng import RNGState, fold_in, gpu_generator, make_key, seed_all_rngs
from ..distributed.collective_log import CollectiveLog
from ..distributed.context import DistributedContext
from ..patches import replacing
from ..recipe import Counters, Recipe, RecipeFunction
from ..state.buffers import SavedBuffers, buffer_places
from .batchnorm import CrossRankBatchNorm
from .offloading import offloading_activations
from .randomness.plain import PlainRandomness


class MicroBatchContext:
    """Tells BatchNorm and the random ops which micro-batch is running, and augments it."""

    micro_batch: MicroBatch  # The one that is running now.

    def __init__(
        self,
        recipe: Recipe,
        batch_norm: CrossRankBatchNorm,
        rng_mode: PlainRandomness,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.model = recipe.model
        self.batch_norm = batch_norm
        self.rng_mode = rng_mode
        self.augment = RecipeFunction(recipe.augment) if recipe.augment else None
        self.counters: Counters = {"step": 0, "epoch": 0, "total_steps": 1}  # Whoever runs the recipe keeps them true.
        self.phase_step = 0  # Finished steps of the current phase.
        self.has_means = False  # Whether a loss may return a `Mean`.
        self.offloads_activations = False
        self.changing: set[int] = set()  # For --recompute: the identities of tensors that a forward pass may change.
        self.written_through_data: set[int] = set()  # Those of the weights that it changes behind autograd's back.
        self._starting_buffers: SavedBuffers | None = None

        self.augment_mixes_samples = recipe._batching.augment_mixes_samples
        self.around_forward: Callable[[MicroBatch], AbstractContextManager[Any]] = nullcontext  # For the splitter.
        self.rank = distributed.rank if distributed else 0
        self.collectives = distributed.collectives if distributed else CollectiveLog()

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[Any]:
        """Yield the data that the model should see."""
        self.micro_batch = micro_batch
        self.batch_norm.is_padding = micro_batch.is_padding
        if self._starting_buffers:
            self._starting_buffers.restore()

        # With one seed, all ranks agree on what they draw once for a whole batch.
        if micro_batch.rng_state:
            micro_batch.rng_state.restore()
        else:
            seed_all_rngs(micro_batch.seed)
        if self.rank and micro_batch.copies == 1 and self.rng_mode.has_fused_dropout and torch.cuda.is_initialized():
            torch.cuda.manual_seed((micro_batch.seed + self.rank) % 2**63)  # Or all ranks would draw the same masks.

        offloading = offloading_activations() if self.offloads_activations else nullcontext()
        with self.rng_mode.using_keys(micro_batch.keys), self.around_forward(micro_batch), offloading:
            if self.model.training and not micro_batch.is_augmented:
                yield self._augment(micro_batch)
            else:
                yield micro_batch.data
        self.collectives.record("the end of the forward pass")

    @contextmanager
    def on_whole_batch(self) -> Iterator[None]:
        """A step on the whole global batch runs inside this context, with its backward pass."""
        with self._plain_batch_norm(), replacing(self.batch_norm, "layers_in_pieces", set()):
            yield

    @contextmanager
    def on_rows(self, rows: range, count: int, *, is_padding: bool) -> Iterator[None]:
        """Within such a step, a split call runs some of its `count` rows inside this context."""
        self.batch_norm.is_padding = is_padding
        with ExitStack() as stack:
            stack.enter_context(replacing(self.batch_norm, "enabled", True))
            stack.enter_context(self.rng_mode.on_rows(rows, count))
            generator = gpu_generator() if self.rng_mode.has_fused_dropout else None
            if generator:  # These rows get masks of their own, and afterwards the ranks' generators agree again.
                seed, offset = generator.initial_seed(), generator.get_offset()
                stack.callback(lambda: generator.manual_seed(seed).set_offset(offset + 4))
                generator.manual_seed(make_key(seed, offset, rows.start) % 2**63)
            yield

    @contextmanager
    def counting(self, counters: Counters) -> Iterator[None]:
        """Tell the recipe's functions other counters than the true ones, for a while."""
        true_counters = self.counters
        self.counters = counters
        try:
            yield
        finally:
            self.counters = true_counters

    def augmented(self, micro_batch: MicroBatch) -> MicroBatch:
        """Augment a micro-batch now, for a step that runs it more than once."""
        if micro_batch.is_augmented or not self.augment or not self.model.training:
            return micro_batch
        with replacing(self, "around_forward", nullcontext), self.running(micro_batch) as data:
            return micro_batch._replace(data=data, is_augmented=True)

    def augmented_as_a_whole(self, global_batch: MicroBatch) -> MicroBatch:
        """Augment a whole global batch. Every rank gets the same result, whatever random numbers it takes."""
        seed_all_rngs(global_batch.seed)
        with self.rng_mode.using_keys(global_batch.keys), self.rng_mode.on_whole_batch(), self._plain_batch_norm():
            data = self._augment(global_batch)
        return global_batch._replace(data=data, is_augmented=True, rng_state=RNGState.capture())

    def _augment(self, micro_batch: MicroBatch) -> Any:
        if not self.augment:
            return micro_batch.data
        keys = fold_in(micro_batch.keys, 1)  # These differ from the keys that the loss gets.
        return self.augment(micro_batch.data, keys=keys, **self.counters)

    @contextmanager
    def same_buffers_for_each_micro_batch(self) -> Iterator[None]:
        """Spectral norm refines its buffers in each forward pass. Gradient accumulation should not add refinements.

        BatchNorm's statistics are left out, since they should see every micro-batch.
        """
        self._starting_buffers = SavedBuffers(buffer_places(self.model, without=(_BatchNorm,)))
        try:
            yield
        finally:
            self._starting_buffers = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give plain BatchNorm and plain random ops to code that already sees the whole global batch."""
        keys = self.rng_mode.keys
        self.rng_mode.keys = None
        try:
            with self._plain_batch_norm():
                yield
        finally:
            self.rng_mode.keys = keys

    def _plain_batch_norm(self) -> AbstractContextManager[None]:
        return replacing(self.batch_norm, "enabled", False)
