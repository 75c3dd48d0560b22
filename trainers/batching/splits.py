"""Which of a recipe's splits a dataset is, and how its samples are collated."""

from typing import Any

from ..recipe import Collate, Recipe
from .stream import Stream


def split_of(recipe: Recipe, dataset: Any, *, training: bool) -> str | None:
    """Return "training", "validation" or "test", or None for any other dataset."""
    splits = {"validation": recipe.val, "test": recipe.test, "training": recipe.train}
    for name, split in splits.items():
        is_examples = isinstance(split, Stream) and vars(split).get("examples") is dataset
        if (dataset is split or is_examples) and (name == "training" or not training):
            return name
    return None


def collate_of(recipe: Recipe, dataset: Any, *, training: bool) -> Collate | None:
    """The training split's collate may augment. So outside of training, that of validation is the default."""
    if training:
        return recipe.collate
    collates = recipe._batching.held_out_collates
    split = split_of(recipe, dataset, training=False)
    return collates.get(split or "", collates.get("validation", recipe.collate))


def streams_of(recipe: Recipe) -> list[Stream]:
    return [dataset for dataset in (recipe.train, recipe.val, recipe.test) if isinstance(dataset, Stream)]
