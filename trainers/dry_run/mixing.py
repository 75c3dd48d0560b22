"""Finding out whether a recipe's `augment` mixes samples, as mixup and CutMix do."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ..batching.dataset_state import preserve_own_generators
from ..batching.rng import fork_global_rngs
from ..guards.rollback import Rollback
from ..invariance.global_augment import Column, columns_of, has_rows
from ..recipe import Recipe
from .runner import DryRunner, recipe_calls

SEEDS_TRIED = 48  # Mixing often happens only with some probability.
SAMPLES = (0, 1, 2, 3)
OTHER_NEIGHBOURS = (0, 4, 4, 4)  # The first sample is the same, and all the others differ.
MORE_SAMPLES = (0, 1, 2, 3, 4, 0)


def note_mixing(runner: DryRunner) -> Recipe:
    """Return the runner's recipe, marked if its `augment` must get the global batch. This leaves no other trace."""
    recipe = runner.recipe
    if not recipe.augment:
        return recipe
    rollback = Rollback(recipe)
    if not rollback.is_complete:
        return recipe
    try:
        with fork_global_rngs(), preserve_own_generators(recipe.train), torch.no_grad():
            mixes = _mixes_samples(runner) and _keeps_rows(runner)
    except Exception:  # The dry run will meet the same error, and report it.
        mixes = False
    finally:
        rollback.restore()
    return replace(recipe, _batching=replace(recipe._batching, augment_mixes_samples=mixes))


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
