"""Turning whatever a recipe gives as its data into map-style datasets. The loop makes the batches itself."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from anyrank.trainers import Options, Recipe, RecipeWarning, UsageError
from anyrank.trainers.checkpoint.encoding import tensor_checksum
from anyrank.trainers.distributed.context import weight_dtype

# These visit every sample once in an epoch, so the loop's own order can take their place.
PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def with_plain_datasets(recipe: Recipe, options: Options) -> Recipe:
    given = {"train": recipe.train, "val": recipe.val, "test": recipe.test}
    dtype = weight_dtype(options.precision)
    splits = {}
    for name, value in given.items():
        if value is not None or name == "train":
            splits[name] = _as_dataset(name, value, dtype)

    loaders: dict[str, Any] = {name: value for name, value in given.items() if isinstance(value, data.DataLoader)}
    collate = recipe.collate or _common_collate(list(loaders.values()))
    if "train" in loaders and loaders["train"].batch_size != options.batch_size:
        warnings.warn(
            f"Only the DataLoader's dataset and collate_fn are used. Batches have {options.batch_size} samples, "
            f"not its {loaders['train'].batch_size}: set that with --batch-size.",
            RecipeWarning,
            stacklevel=1,
        )

    if "val" not in splits and options.val_fraction:
        splits["train"], splits["val"] = _split_off_validation(splits["train"], options)
    return replace(recipe, **splits, collate=collate)


def _common_collate(loaders: list[data.DataLoader[Any]]) -> Any:
    collates = {loader.collate_fn for loader in loaders} - {data.default_collate}
    if len(collates) > 1:
        raise UsageError("The DataLoaders collate in different ways. Give the recipe one `collate` for all splits.")
    return collates.pop() if collates else None


def _as_dataset(name: str, value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, data.DataLoader):
        value = _dataset_of_loader(name, value)
    if isinstance(value, tuple) and value and all(isinstance(item, Tensor | np.ndarray) for item in value):
        value = _dataset_of_arrays(name, value, dtype)
    elif isinstance(value, Tensor | np.ndarray) and value.ndim:
        value = _Rows(_dataset_of_arrays(name, (value,), dtype).tensors[0])

    if isinstance(value, data.IterableDataset) or not (hasattr(value, "__getitem__") and hasattr(value, "__len__")):
        raise UsageError(
            f"`{name}` is a {type(value).__name__}, but must be a dataset with __len__ and __getitem__: samples are "
            "shared out, keyed and resumed by their index. If a stream fits in memory, pass list(stream)."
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
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise UsageError(f"The arrays of `{name}` differ in length: {', '.join(map(str, lengths))}.")
    tensors = [torch.as_tensor(array) for array in arrays]
    # NumPy's default is float64, which a float32 model would refuse.
    return data.TensorDataset(*(tensor.to(dtype) if tensor.dtype == torch.float64 else tensor for tensor in tensors))


def _dataset_of_loader(name: str, loader: data.DataLoader[Any]) -> Any:
    if isinstance(loader.dataset, data.IterableDataset):
        return loader.dataset
    sampler = loader.sampler
    if loader.batch_size is not None:
        if type(sampler) is data.SubsetRandomSampler:
            return data.Subset(loader.dataset, [int(index) for index in sampler.indices])
        if type(sampler) in PLAIN_SAMPLERS and not getattr(sampler, "replacement", False):
            return loader.dataset
    raise UsageError(
        f"The DataLoader of `{name}` has a sampler or batches of its own, which would not be the same on any number "
        "of processes. Pass its dataset. To choose or repeat samples, use Subset(dataset, list(sampler)); to "
        "balance classes, weigh the loss."
    )


def _split_off_validation(dataset: Any, options: Options) -> list[Any]:
    val_size = max(1, round(len(dataset) * options.val_fraction))
    if val_size >= len(dataset):
        raise UsageError(f"--val-fraction {options.val_fraction} leaves none of {len(dataset)} sample(s) to train on.")
    generator = torch.Generator().manual_seed(options.seed)
    return data.random_split(dataset, [len(dataset) - val_size, val_size], generator)
