"""Datasets with a `__getitems__` method, which a DataLoader calls in place of `__getitem__`.

The loop needs single samples, to check them and to give each its own seed. `Shortcuts` then finds out that it may load
them together again.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils import data

from anyrank.trainers.batching.dataset_state import preserve_own_generators
from anyrank.trainers.batching.rng import fork_global_rngs
from anyrank.trainers.batching.samples import Rows, collate_samples
from anyrank.trainers.batching.shortcuts import innermost_dataset
from anyrank.trainers.recipe import Collate

PROBED_SIZES = (2, 3)  # A list of columns has as many entries as samples for at most one of these.


def makes_batches(loader: data.DataLoader[Any]) -> bool:
    """Whether `__getitems__` returns a whole batch, which the loader's `collate_fn` only has to hand on."""
    dataset: Any = innermost_dataset(loader.dataset)
    if loader.collate_fn is data.default_collate or not hasattr(dataset, "__getitems__"):
        return False
    results = {}
    with fork_global_rngs(), preserve_own_generators(dataset), suppress(Exception):  # Training meets any error again.
        results = {size: dataset.__getitems__(list(range(size))) for size in PROBED_SIZES}
    return not all(isinstance(result, Sequence) and len(result) == size for size, result in results.items())


def after_joining_rows(collate: Collate) -> Collate:
    """Return the collate function for the samples of `BatchesAsSamples`."""
    return partial(_join_and_collate, collate)


def _join_and_collate(collate: Collate, samples: list[Any]) -> Any:
    return collate(collate_samples(samples))


def with_single_samples(dataset: Any) -> Any:
    """Give a `__getitem__` to a dataset that has only `__getitems__`."""
    innermost = innermost_dataset(dataset)
    lacks_getitem = getattr(type(innermost), "__getitem__", data.Dataset.__getitem__) is data.Dataset.__getitem__
    return _ByGetitems(dataset) if lacks_getitem and hasattr(innermost, "__getitems__") else dataset


class _ByGetitems(data.Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self.dataset.__getitems__(indices)


class BatchesAsSamples(_ByGetitems):
    """Each of its samples is a batch of one."""

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [Rows(self.dataset.__getitems__(indices))]
