"""Choosing the loader for a dataset, and counting the steps that it will give."""

from typing import Any

from ..distributed.context import DistributedContext
from ..errors import UsageError
from ..options import Options
from ..recipe import Recipe, all_phases, counters_used_by
from .loader import Loader, MicroBatchDataset
from .order import BatchBounds
from .stream import Stream, length_of
from .stream_loader import StreamLoader

GIVE_A_LENGTH = "Pass --steps-per-epoch N, or give the IterableDataset a `__len__`."


class Loaders:
    """A job's loaders. Each is made when it is first needed."""

    def __init__(self, recipe: Recipe, options: Options, distributed: DistributedContext) -> None:
        self.recipe = recipe
        self.options = options
        self.distributed = distributed
        self._loaders: dict[tuple[int, bool], Loader | StreamLoader] = {}

    def get(self, dataset: Any, *, training: bool = False) -> Loader | StreamLoader:
        key = (id(dataset), training)
        if key not in self._loaders:
            self._loaders[key] = self._make(dataset, training=training)
        return self._loaders[key]

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _make(self, dataset: Any, *, training: bool) -> Loader | StreamLoader:
        collate = self.recipe.collate
        if isinstance(dataset, Stream):
            return StreamLoader(dataset, collate, self.options, self.distributed, training=training)
        micro_batches = MicroBatchDataset(dataset, self.distributed.dtype, collate)
        user_sampler = self.recipe._batching.sampler if training else None
        return Loader(micro_batches, self.options, self.distributed, training=training, user_sampler=user_sampler)


def with_loader_defaults(options: Options, recipe: Recipe) -> Options:
    """Take the batch size and `drop_last` from the recipe's DataLoader, unless the user has given those options."""
    batching = recipe._batching
    defaults = {"batch_size": batching.batch_size, "drop_last": batching.drop_last}
    changes = {name: value for name, value in defaults.items() if value and name not in options.model_fields_set}
    return options.model_copy(update=changes)


def count_steps_per_epoch(recipe: Recipe, options: Options) -> int | None:
    """Count the steps of the first epoch, or return None for a stream without a length. Call it before training."""
    if options.steps_per_epoch:
        if not isinstance(recipe.train, Stream):
            raise UsageError("--steps-per-epoch is for an IterableDataset. To validate more often, use --val-every.")
        return options.steps_per_epoch

    num_samples = length_of(recipe.train)
    if recipe._batching.sampler:
        order = recipe._batching.sampler.order(0)
        if order.batch_bounds:
            return len(order.batch_bounds)
        num_samples = len(order.indices)
    if num_samples is None:
        return None
    steps = len(BatchBounds(num_samples, options.batch_size, training=True, drop_last=options.drop_last))
    if not steps:
        raise UsageError(
            f"With drop_last, {num_samples} sample(s) give no batch of {options.batch_size}. "
            "Lower --batch-size, or pass --no-drop-last."
        )
    return steps


def count_total_steps(recipe: Recipe, options: Options) -> int | None:
    """Return the number of steps that all phases together are planned to take."""
    steps_per_epoch = count_steps_per_epoch(recipe, options)
    if steps_per_epoch is not None:
        return steps_per_epoch * count_epochs(recipe, options)
    if "total_steps" in counters_used_by(recipe):
        raise UsageError(f"The recipe asks for `total_steps`, but its stream has no length. {GIVE_A_LENGTH}")
    return None


def count_epochs(recipe: Recipe, options: Options) -> int:
    return sum(phase.epochs or options.epochs for phase in all_phases(recipe))
