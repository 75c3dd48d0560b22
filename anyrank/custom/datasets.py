"""Turning whatever a recipe gives as its data into map-style datasets or streams. The loop makes the batches itself."""

import warnings
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from anyrank.trainers import Options, Recipe, RecipeWarning, UsageError
from anyrank.trainers.batching.stream import Stream
from anyrank.trainers.checkpoint.encoding import tensor_checksum
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.trainers.recipe import Batching

from .data_loaders import batching_of, dataset_of_loader
from .splitting import held_out_indices


def with_plain_datasets(recipe: Recipe, options: Options) -> Recipe:
    dtype = weight_dtype(options.precision)
    train = as_dataset("train", recipe.train, dtype, options.seed)
    val = None if recipe.val is None else as_dataset("val", recipe.val, dtype, options.seed)
    test = None if recipe.test is None else as_dataset("test", recipe.test, dtype, options.seed)

    loaders = [given for given in (recipe.train, recipe.val, recipe.test) if isinstance(given, data.DataLoader)]
    collate = recipe.collate or _common_collate(loaders)
    batching = batching_of(recipe.train, options) if isinstance(recipe.train, data.DataLoader) else Batching()
    if isinstance(train, Stream) and options.workers:
        _warn("--workers does not apply to an IterableDataset. Each process reads it itself, to keep its order.")

    if options.fold and val is not None:
        _warn("--fold validates on a part of `train`, so the recipe's own `val` is not used.")
    if options.fold or (val is None and options.val_fraction):
        train, val = _split_off_validation(train, recipe, options)
        if batching.sampler:
            batching.sampler.restrict_to(train.indices)
    if batching.sampler and batching.sampler.yields_batches:
        batching = _with_size_of_largest_batch(batching, options)
    return replace(recipe, train=train, val=val, test=test, collate=collate, _batching=batching)


def _with_size_of_largest_batch(batching: Batching, options: Options) -> Batching:
    """A batch sampler makes the training batches itself, and the other splits get batches of this size."""
    assert batching.sampler
    largest = max(stop - start for start, stop in batching.sampler.order(0).batch_bounds or ())
    if "batch_size" in options.model_fields_set and options.batch_size != largest:
        _warn("The DataLoader's batch_sampler makes the training batches, so --batch-size applies only to validation.")
    return replace(batching, batch_size=largest)


def _warn(text: str) -> None:
    warnings.warn(text, RecipeWarning, stacklevel=1)


def _common_collate(loaders: list[data.DataLoader[Any]]) -> Any:
    """A collate may be a dataclass, like those of transformers, which can be compared but not put into a set."""
    collates = [loader.collate_fn for loader in loaders if loader.collate_fn is not data.default_collate]
    if any(collate is not collates[0] and collate != collates[0] for collate in collates):
        raise UsageError("The DataLoaders collate in different ways. Give the recipe one `collate` for all splits.")
    return collates[0] if collates else None


def as_dataset(name: str, value: Any, dtype: torch.dtype, seed: int = 0) -> Any:
    """Return a map-style dataset or a `Stream`. `name` is that of the split."""
    if isinstance(value, data.DataLoader):
        value = dataset_of_loader(name, value, seed)
    if isinstance(value, tuple) and value and all(isinstance(item, Tensor | np.ndarray) for item in value):
        value = _dataset_of_arrays(name, value, dtype)
    elif isinstance(value, Tensor | np.ndarray) and value.ndim:
        value = _Rows(_dataset_of_arrays(name, (value,), dtype).tensors[0])

    if isinstance(value, Iterator) and not isinstance(value, data.IterableDataset):
        raise UsageError(
            f"`{name}` is a {type(value).__name__}, which can be read only once. Each epoch and each resume reads a "
            "stream from its start, so put the code into the `__iter__` of an IterableDataset."
        )
    is_sampler = isinstance(value, data.Sampler)
    is_map_style = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if isinstance(value, data.IterableDataset) or (isinstance(value, Iterable) and not is_map_style and not is_sampler):
        return Stream(value, seed)
    if not is_map_style:
        raise UsageError(
            f"`{name}` is a {type(value).__name__}, but must be a dataset with __len__ and __getitem__, or an "
            "IterableDataset."
        )
    if len(value) == 0:
        raise UsageError(f"`{name}` has no samples.")
    return value


class _Rows(data.Dataset[Tensor]):
    """The rows of one tensor. Unlike a TensorDataset's, its batches are tensors and not tuples."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: int) -> Tensor:
        return self.tensor[index]

    def unseeded_batch(self, indices: list[int]) -> Tensor:
        return self.tensor[indices]

    @property
    def fingerprint(self) -> int:
        return tensor_checksum(self.tensor)


def _dataset_of_arrays(name: str, arrays: tuple[Any, ...], dtype: torch.dtype) -> data.TensorDataset:
    lengths = [len(each) for each in arrays]
    if len(set(lengths)) > 1:
        raise UsageError(f"The arrays of `{name}` differ in length: {', '.join(map(str, lengths))}.")
    tensors = [torch.as_tensor(each) for each in arrays]
    # NumPy's default is float64, which a float32 model would refuse.
    return data.TensorDataset(*(tensor.to(dtype) if tensor.dtype == torch.float64 else tensor for tensor in tensors))


def _split_off_validation(dataset: Any, recipe: Recipe, options: Options) -> list[Any]:
    if isinstance(dataset, Stream):
        raise UsageError(
            "--fold and --val-fraction hold samples out by their index, which an IterableDataset lacks. Give the "
            "recipe a `val` of its own, such as stream.take(1000) beside train=stream.skip(1000)."
        )
    if options.fold or recipe.groups is not None:
        return [data.Subset(dataset, indices) for indices in held_out_indices(len(dataset), recipe.groups, options)]

    val_size = max(1, round(len(dataset) * options.val_fraction))
    if val_size >= len(dataset):
        raise UsageError(f"--val-fraction {options.val_fraction} leaves none of {len(dataset)} sample(s) to train on.")
    # This is `random_split`, whose lists of indices would take ten times the memory.
    dtype = torch.int32 if len(dataset) < 2**31 else torch.int64
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(options.seed), dtype=dtype).numpy()
    return [data.Subset(dataset, _as_compact_list(part)) for part in (order[:-val_size], order[-val_size:])]


def _as_compact_list(numbers: np.ndarray) -> "array[int]":
    """Unlike NumPy's, this array gives Python's own ints, which some datasets need."""
    compact = array(numbers.dtype.char)
    compact.frombytes(numbers.view(np.uint8).data)
    return compact
