"""Choosing the loader for a dataset, and counting the steps that it will give."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..distributed.context import DistributedContext
from ..errors import UsageError
from ..options import Options
from ..recipe import Recipe, all_phases, counters_used_by
from .batch import MicroBatchDataset
from .loader import Loader
from .order import BatchBounds
from .splits import collate_of, split_of
from .stream import Stream, length_of
from .stream_loader import StreamLoader

DECIDED_BY_SOME_RECIPES = ("epochs", "optimizer", "weight_decay", "schedule")
GIVE_A_LENGTH = "Pass --steps-per-epoch N, or give the IterableDataset a `__len__`."


class Loaders:
    """A job's loaders. Each is made when it is first needed."""

    def __init__(
        self,
        recipe: Recipe,
        options: Options,
        distributed: DistributedContext,
        max_samples: Callable[[bool], int | None] = lambda _training: None,
    ) -> None:
        """`max_samples(training)` is the most that a micro-batch may hold."""
        self.max_samples = max_samples
        self.recipe = recipe
        self.options = options
        self.distributed = distributed
        self.sends_samples = False  # See `MicroBatchDataset`.
        self._loaders: dict[tuple[int, bool], Loader | StreamLoader] = {}

    def get(self, dataset: Any, *, training: bool = False) -> Loader | StreamLoader:
        key = (id(dataset), training)
        if key not in self._loaders:
            self._loaders[key] = self._make(dataset, training=training)
        return self._loaders[key]

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def reload(self) -> None:
        for loader in self._loaders.values():
            loader.reload()

    def _make(self, dataset: Any, *, training: bool) -> Loader | StreamLoader:
        collate = collate_of(self.recipe, dataset, training=training)
        split = split_of(self.recipe, dataset, training=training)
        settings: dict[str, Any] = {"training": training, "max_samples": partial(self.max_samples, training)}
        if isinstance(dataset, Stream):
            return StreamLoader(dataset, collate, split, self.options, self.distributed, **settings)
        micro_batches = MicroBatchDataset(dataset, self.distributed.dtype, collate, split)
        micro_batches.sends_samples = self.sends_samples
        return Loader(micro_batches, self.options, self.distributed, batching=self.recipe._batching, **settings)


def options_as_used(options: Options, recipe: Recipe) -> Options:
    """Return the options that really apply to a recipe.

    Its DataLoader gives the defaults of some. Others have no effect, since the recipe decides those things itself.
    """
    batching = recipe._batching
    defaults: dict[str, Any] = {"batch_size": batching.batch_size, "drop_last": batching.drop_last}
    changes = {name: value for name, value in defaults.items() if value and name not in options.model_fields_set}
    if options.workers is None and not isinstance(recipe.train, Stream):
        changes["workers"] = batching.workers
    if options.shards and options.accumulate > 1:
        if "accumulate" in options.given_now:
            raise UsageError(
                "--accumulate would have no effect with --shards, since a process runs one shard at a time. "
                "Leave it out. More shards need less memory."
            )
        changes["accumulate"] = 1
    for name in DECIDED_BY_SOME_RECIPES:
        if getattr(options, name) is None:
            changes[name] = type(options).model_fields[name].default
    return options.model_copy(update=changes | dict(recipe._unused_options))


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
