"""Finding out whether a recipe's `augment` mixes samples, as mixup and CutMix do, and whether that will work."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..batching.order import BatchBounds, count_batch_sizes
from ..batching.sampler import ShardSplitter
from ..batching.stream import length_of
from ..errors import UsageError
from ..locations import error_location
from ..options import Options
from ..recipe import Recipe, RecipeFunction
from .dry_run import DryRunner, RecipeCall, recipe_calls
from .global_batch import Column, columns_of, has_rows

SEEDS_TRIED = 48  # Mixing often happens only with some probability.
SAMPLES = (0, 1, 2, 3)
OTHER_NEIGHBOURS = (0, 4, 4, 4)  # The first sample is the same, and all the others differ.
MORE_SAMPLES = (0, 1, 2, 3, 4, 0)


def note_mixing(runner: DryRunner) -> Recipe:
    """Return the runner's recipe, marked if its `augment` must get the global batch. This leaves no other trace."""
    recipe = runner.recipe
    if not recipe.augment:
        return recipe
    mixes = False
    with runner.isolated(), torch.no_grad(), suppress(Exception):  # The rest of the dry run meets any error again.
        mixes = runner.snapshot.is_complete and _mixes_samples(runner) and _keeps_rows(runner)
    return replace(recipe, _batching=replace(recipe._batching, augment_mixes_samples=mixes))


def require_usable_mixing(runner: DryRunner, options: Options) -> None:
    """Refuse two slips with mixup that would end the run only after its first epoch. This leaves no trace."""
    recipe = runner.recipe
    if not recipe._batching.augment_mixes_samples:
        return
    with runner.isolated():
        _require_odd_batches_to_work(runner, options)
        for call in recipe_calls(recipe):
            if call.role == "loss" and not call.training:
                _require_loss_to_work_unmixed(runner, call)


def _require_odd_batches_to_work(runner: DryRunner, options: Options) -> None:
    """timm's Mixup takes only batches of an even size."""
    if not _may_have_odd_batch(runner.recipe, options):
        return
    batch = runner.fetch(recipe_calls(runner.recipe)[0], MORE_SAMPLES[:5])
    error = _error_of(partial(runner.augment, batch, 0))
    good_size = "an even --batch-size"
    if options.shards:
        good_size = f"a --batch-size that is a multiple of {2 * options.shards}, since each shard is mixed by itself"
    if error:
        _refuse(
            error,
            "`augment` fails on an odd number of samples",
            f"A batch of this run may have one, such as an epoch's last. Pass --drop-last and {good_size}.",
        )


def _may_have_odd_batch(recipe: Recipe, options: Options) -> bool:
    num_samples = length_of(recipe.train)
    bounds: Sequence[tuple[int, int]] | None = None
    if recipe._batching.sampler:
        indices, bounds = recipe._batching.sampler.order(0)
        num_samples = len(indices)
    if num_samples is None:  # Nothing says where this stream ends.
        return _has_odd_part(options.batch_size, options) or not options.drop_last
    bounds = bounds or BatchBounds(num_samples, options.batch_size, training=True, drop_last=options.drop_last)
    return any(_has_odd_part(size, options) for size in count_batch_sizes(bounds))


def _has_odd_part(batch_size: int, options: Options) -> bool:
    """`augment` gets the whole global batch, or with --shards one shard at a time."""
    splitter = ShardSplitter(options.batch_size, options.shards or 1, world_size=1)
    return any(len(rows) % 2 for rows in splitter.rows_of_shards(batch_size))


def _require_loss_to_work_unmixed(runner: DryRunner, call: RecipeCall) -> None:
    """The loss is to blame only if it works on the same samples once they are mixed."""

    def run_loss(samples: Sequence[int], *, is_mixed: bool) -> None:
        micro_batch = runner.fetch(call, samples)
        if is_mixed:
            micro_batch = runner.context.augmented_as_a_whole(micro_batch)
        offered = {"keys": micro_batch.keys, **runner.context.counters}
        with torch.set_grad_enabled(call.enables_grad):
            RecipeFunction(call.function)(runner.model.eval(), micro_batch.data, **offered)

    for samples in (SAMPLES, MORE_SAMPLES):  # With as many samples as classes, broadcasting would hide the fault.
        error = _error_of(partial(run_loss, samples, is_mixed=False))
        if error and not _error_of(partial(run_loss, samples, is_mixed=True)):
            _refuse(
                error,
                "The loss fails on a validation batch",
                "`augment` runs only in training, so the loss must also take batches that are not mixed. Use "
                "F.cross_entropy, which takes both soft labels and class numbers, or branch on `model.training`.",
            )


def _error_of(function: Callable[[], object]) -> Exception | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            function()
    except Exception as error:
        return error
    return None


def _refuse(error: Exception, problem: str, fix: str) -> None:
    location = error_location(error)
    message = f"{problem}, with {type(error).__name__}: {error}. {fix}"
    raise UsageError(f"{location}: {message}" if location else message)


def _mixes_samples(runner: DryRunner) -> bool:
    """Both batches have one size and one seed, so the first sample can change only through its neighbours."""
    call = recipe_calls(runner.recipe)[0]
    batches = [runner.fetch(call, samples) for samples in (SAMPLES, OTHER_NEIGHBOURS)]
    if _first_rows_differ(*(columns_of(batch.data) for batch in batches)):
        return False  # The collate function or the dataset is at fault, which the dry run will say.

    for counters, seed in product(runner.counters_to_try, range(SEEDS_TRIED)):
        runner.context.counters = counters
        if _first_rows_differ(*(runner.augment(batch, seed) for batch in batches)):
            # An `augment` with a generator or a count of its own differs from call to call anyway.
            return not _first_rows_differ(*(runner.augment(batches[0], seed) for _ in range(2)))
    return False


def _keeps_rows(runner: DryRunner) -> bool:
    """Whether every tensor has a row for each sample, so that the batch can be gathered and split again."""
    call = recipe_calls(runner.recipe)[0]
    for samples in (SAMPLES, MORE_SAMPLES):
        batch = runner.fetch(call, samples)
        outputs = [column for column in runner.augment(batch, 0) if not _is_single_number(column)]
        if not all(has_rows(column, len(samples)) for column in [*columns_of(batch.data), *outputs]):
            return False
    return True


def _is_single_number(column: Column) -> bool:
    return isinstance(column, Tensor) and column.numel() == 1


def _first_rows_differ(first: Sequence[Column], second: Sequence[Column]) -> bool:
    for one, other in zip(first, second, strict=True):
        if isinstance(one, Tensor) and isinstance(other, Tensor) and has_rows(one, len(SAMPLES)):
            is_same = one.shape == other.shape and torch.allclose(one[0], other[0], equal_nan=True)
            if not is_same:
                return True
    return False
