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
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.trainers.recipe import Batching, Collate
from anyrank.trainers.state.encoding import tensor_checksum

from .augmented_validation import AUGMENTED, LIKE_TEST, Loading, loaded_like_test
from .data_loaders import batching_of, dataset_of_loader
from .getitems import after_joining_rows, makes_batches, with_single_samples
from .splitting import held_out_indices


def with_plain_datasets(recipe: Recipe, options: Options) -> Recipe:
    dtype = weight_dtype(options.precision)
    train = as_dataset("train", recipe.train, dtype, options.seed)
    val = None if recipe.val is None else as_dataset("val", recipe.val, dtype, options.seed)
    test = None if recipe.test is None else as_dataset("test", recipe.test, dtype, options.seed)

    collate, held_out_collates = _collates_of(recipe)
    batching = batching_of(recipe.train, options) if isinstance(recipe.train, data.DataLoader) else Batching()
    batching = replace(batching, held_out_collates=held_out_collates)
    for stream, loader in ((train, recipe.train), (val, recipe.val), (test, recipe.test)):
        if isinstance(stream, Stream) and isinstance(loader, data.DataLoader):
            stream.loader_workers = loader.num_workers
            stream.worker_init_fn = loader.worker_init_fn

    if options.fold and val is not None:
        _warn("--fold validates on a part of `train`, so the recipe's own `val` is not used.")
    if options.fold or (val is None and options.val_fraction):
        train, val = _split_off_validation(train, recipe, options, keep_order=not batching.shuffle)
        if batching.sampler:
            batching.sampler.restrict_to(train.indices)
        val, batching = _without_augmentation(Loading(val, collate), test, batching, recipe, dtype)
    if batching.sampler and batching.sampler.yields_batches:
        batching = _with_size_of_largest_batch(batching, options)
    return replace(recipe, train=train, val=val, test=test, collate=collate, _batching=batching)


def _without_augmentation(
    val: Loading, test: Any, batching: Batching, recipe: Recipe, dtype: torch.dtype
) -> tuple[Any, Batching]:
    """Return the samples to validate on, which were split off from `train`, and `batching` with their collate."""
    if recipe.unaugmented is not None:
        dataset = as_dataset("unaugmented", recipe.unaugmented, dtype)
        if isinstance(dataset, Stream) or len(dataset) != len(val.dataset.dataset):
            raise UsageError("`unaugmented` must hold the same samples as `train`, in the same order.")
        is_loader = isinstance(recipe.unaugmented, data.DataLoader) and not recipe.collate
        collate = own_collate(recipe.unaugmented) if is_loader else val.collate
        val = Loading(data.Subset(dataset, val.dataset.indices), collate)
    elif val.is_random():
        like_test = loaded_like_test(val.dataset, Loading(test, batching.held_out_collates.get("test", val.collate)))
        _warn(LIKE_TEST if like_test else AUGMENTED)
        batching = replace(batching, validates_like_test=bool(like_test))
        val = like_test or val
    return val.dataset, replace(batching, held_out_collates={**batching.held_out_collates, "validation": val.collate})


def _with_size_of_largest_batch(batching: Batching, options: Options) -> Batching:
    """A batch sampler makes the training batches itself, and the other splits get batches of this size."""
    assert batching.sampler
    largest = max(stop - start for start, stop in batching.sampler.order(0).batch_bounds or ())
    if "batch_size" in options.model_fields_set and options.batch_size != largest:
        _warn("The DataLoader's batch_sampler makes the training batches, so --batch-size applies only to validation.")
    return replace(batching, batch_size=largest)


def _warn(text: str) -> None:
    warnings.warn(text, RecipeWarning, stacklevel=1)


def _collates_of(recipe: Recipe) -> tuple[Collate | None, dict[str, Collate | None]]:
    """Return the collate of training, and those of the other splits. A split that is no DataLoader borrows one."""
    if recipe.collate:
        return recipe.collate, {}
    splits = {"validation": recipe.val, "test": recipe.test, "training": recipe.train}
    collates = {name: own_collate(split) for name, split in splits.items() if isinstance(split, data.DataLoader)}
    borrowed = next(iter(collates.values()), None)
    return collates.pop("training", borrowed), collates


def own_collate(loader: data.DataLoader[Any]) -> Collate | None:
    if loader.collate_fn is data.default_collate:
        return None
    return after_joining_rows(loader.collate_fn) if makes_batches(loader) else loader.collate_fn


def as_dataset(name: str, value: Any, dtype: torch.dtype, seed: int = 0) -> Any:
    """Return a map-style dataset or a `Stream`. `name` is that of the split."""
    if isinstance(value, data.DataLoader):
        value = dataset_of_loader(name, value, seed)
    else:
        value = with_single_samples(value)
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


def _split_off_validation(dataset: Any, recipe: Recipe, options: Options, *, keep_order: bool) -> list[Any]:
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
    generator = torch.Generator().manual_seed(options.building_seed)
    order = torch.randperm(len(dataset), generator=generator, dtype=dtype).numpy()
    if keep_order:
        order[:-val_size].sort()
    return [data.Subset(dataset, _as_compact_list(part)) for part in (order[:-val_size], order[-val_size:])]


def _as_compact_list(numbers: np.ndarray) -> "array[int]":
    """Unlike NumPy's, this array gives Python's own ints, which some datasets need."""
    compact = array(numbers.dtype.char)
    compact.frombytes(numbers.view(np.uint8).data)
    return compact
