"""Telling whether two datasets hold the same samples, without reading them all.

A split has a size and a fingerprint of a few samples. A few changed labels would slip through that, so each column
that a dataset holds in memory, such as `self.labels`, has a checksum too. Checkpoints store all this, so it is format.
"""

import hashlib
import re
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, TensorDataset

from ..batching.batch import MicroBatchDataset
from ..batching.dataset_state import own_generators, preserve_own_generators
from ..batching.sampler import MicroBatchSpec, evenly_spaced
from ..batching.stream import Stream, indexable, length_of
from ..locations import is_user_class
from ..recipe import Recipe
from ..state.encoding import tensor_checksum
from ..state.fingerprint import fingerprint

FINGERPRINTED_SAMPLES = 8
HASHED_VALUES_AT_ONCE = 2**20
UNREPEATABLE = "unrepeatable"  # This stands for the fingerprint of a dataset whose samples differ each time.
SEEDED_PREFIX = "seeded:"  # This marks a fingerprint that was taken with MONAI's transforms seeded. Not every one was.

# Of a larger column, only evenly spaced rows count.
MAX_VALUES_OF_ARRAY = 2**23
MAX_ITEMS_OF_LIST = 20_000
MAX_VALUES_OF_ITEM = 16
MAX_MEMBERS = 1000
FLOAT_TOLERANCE = 1e-4  # Data that is normalized on another number of threads rounds differently.
FILE_NAME = re.compile(r"[/\\]|\.\w{1,5}$")  # Files may move or be renamed.

DataDescription = Mapping[str, Any]
Checksum = str | list[float]


def describe_data(recipe: Recipe) -> dict[str, Any]:
    """Return each split's size and fingerprint under "data", and the checksums of its columns under "columns"."""
    splits = {"training": recipe.train, "validation": recipe.val, "test": recipe.test}
    return describe_splits(splits)


def describe_splits(splits: Mapping[str, Any]) -> dict[str, Any]:
    before = _column_checksums(splits)
    data = {}
    for split, dataset in splits.items():
        data[split] = [0, ""] if dataset is None else [length_of(dataset), _fingerprint(indexable(dataset), split)]

    # A column that changes while samples are loaded is a cache.
    after = _column_checksums(splits)
    columns = {path: checksum for path, checksum in before.items() if after.get(path) == checksum}
    return {"data": data, "columns": columns}


def data_changes(old: DataDescription, new: DataDescription) -> list[str]:
    """Return how the splits that `old` describes differ in `new`."""
    differences = []
    for split, (old_size, old_fingerprint) in old["data"].items():
        new_size, new_fingerprint = new["data"][split]
        if old_size != new_size:
            differences.append(f"the {split} data changed from {old_size} to {new_size} samples")
        elif old_fingerprint != new_fingerprint and _are_comparable(old_fingerprint, new_fingerprint):
            differences.append(f"the contents of the {split} data changed")
    if differences:
        return differences

    for path, checksum in old.get("columns", {}).items():
        if _differs(checksum, new["columns"].get(path, checksum)):
            split, _, column = path.partition("/")
            differences.append(f"the contents of the {split} data changed, in `{column}`")
    return differences


def _are_comparable(first: str, second: str) -> bool:
    if UNREPEATABLE in (first, second):
        return False
    return first.startswith(SEEDED_PREFIX) == second.startswith(SEEDED_PREFIX)


def _fingerprint(dataset: Any, split: str) -> str:
    """Return a dataset's own `fingerprint`, or a hash of a whole TensorDataset, or else a hash of a few samples."""
    if hasattr(dataset, "fingerprint"):
        return str(dataset.fingerprint)

    if type(dataset) is TensorDataset:
        digest = hashlib.blake2b(digest_size=12)
        for tensor in dataset.tensors:
            rows_at_once = max(1, HASHED_VALUES_AT_ONCE * len(tensor) // max(1, tensor.numel()))
            for rows in tensor.detach().split(rows_at_once):
                digest.update(rows.cpu().double().contiguous().numpy().data)
        return digest.hexdigest()

    samples = MicroBatchDataset(dataset, torch.float32, collate=list, split=split)
    spec = MicroBatchSpec.from_indices(evenly_spaced(len(dataset), FINGERPRINTED_SAMPLES))
    with preserve_own_generators(dataset):
        first = _hash_samples(samples, spec)
        generators = list(own_generators(dataset).values())
        states = fingerprint(generators)
        if _hash_samples(samples, spec) != first or fingerprint(generators) != states:
            return UNREPEATABLE
    return SEEDED_PREFIX + first if samples.seedable else first


def _hash_samples(samples: MicroBatchDataset, spec: MicroBatchSpec) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for leaf in tree_leaves(samples.__getitems__(spec).data):
        with suppress(TypeError, ValueError, RuntimeError):  # The leaf is neither a number nor an array.
            magnitude = torch.as_tensor(leaf).double().abs().sum()
            # Only three digits count, since transforms round differently from one machine to the next.
            digest.update(f"{magnitude:.3g} ".encode())
    return digest.hexdigest()


def _column_checksums(splits: Mapping[str, Any]) -> dict[str, Checksum]:
    checksums: dict[str, Checksum] = {}
    seen: set[int] = set()  # Two splits may be Subsets of one dataset.
    for split, dataset in splits.items():
        is_hashed_whole = hasattr(dataset, "fingerprint") or type(dataset) is TensorDataset
        if dataset is not None and not is_hashed_whole and not isinstance(dataset, Stream):
            checksums.update(_checksums_in(f"{split}/{type(dataset).__name__}", dataset, len(dataset), seen))
    return checksums


def _checksums_in(path: str, value: Any, size: int, seen: set[int]) -> Iterator[tuple[str, Checksum]]:
    """Yield a checksum of each array or list in `value` that has a row for each of a dataset's `size` samples."""
    if id(value) in seen or isinstance(value, np.memmap):
        return
    is_table = hasattr(value, "iloc")  # It is one of pandas'.
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    if (is_array or is_table or isinstance(value, list | tuple | array | dict)) and len(value) == size:
        seen.add(id(value))
        if is_table and value.ndim == 2:
            yield from ((f"{path}[{name!r}]", _checksum(column.to_numpy())) for name, column in value.items())
        else:
            yield path, _checksum(value.to_numpy() if is_table else value)
    elif isinstance(value, list | tuple | dict) and len(value) <= MAX_MEMBERS:
        seen.add(id(value))
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _checksums_in(f"{path}[{key!r}]", member, size, seen)
    elif _is_dataset(value):
        seen.add(id(value))
        if hasattr(value, "fingerprint"):
            yield path, str(value.fingerprint)
            return
        for name, attribute in vars(value).items():
            yield from _checksums_in(f"{path}.{name}", attribute, len(value), seen)


def _is_dataset(value: Any) -> bool:
    is_map_style = all(hasattr(type(value), name) for name in ("__len__", "__getitem__"))
    return is_map_style and hasattr(value, "__dict__") and (isinstance(value, Dataset) or is_user_class(type(value)))


def _checksum(column: Any) -> Checksum:
    if isinstance(column, dict):
        return _text_checksum(sorted(map(_as_text, list(column.items())[:MAX_ITEMS_OF_LIST])))
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # It holds something else than plain numbers.
        if isinstance(column, Tensor | np.ndarray):
            return _array_checksum(column)
        if isinstance(column[0], int | float | np.number):
            return _array_checksum(np.array(column))
    return _text_checksum([_as_text(item) for item in column[:: 1 + len(column) // MAX_ITEMS_OF_LIST]])


def _array_checksum(column: Tensor | np.ndarray) -> Checksum:
    """Floats get their norm and a weighted sum, in which each position has another weight."""
    rows = column[:: 1 + int(np.prod(column.shape)) // MAX_VALUES_OF_ARRAY]
    values = rows.detach().cpu() if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    if not values.is_floating_point():
        return str(tensor_checksum(values))
    values = values.reshape(len(values), -1).double().nan_to_num(nan=0.5, posinf=1.5, neginf=-1.5)
    row_weights, column_weights = (torch.arange(1, side + 1, dtype=torch.float64).sin() for side in values.shape)
    return [float(row_weights @ values @ column_weights), float(values.norm())]


def _differs(old: Checksum, new: Checksum) -> bool:
    if isinstance(old, str) or isinstance(new, str):
        return old != new
    (old_sum, norm), (new_sum, _) = old, new
    return abs(old_sum - new_sum) > FLOAT_TOLERANCE * norm


def _text_checksum(texts: list[str]) -> str:
    return str(zlib.crc32("\n".join(texts).encode(errors="replace")))


def _as_text(item: Any, depth: int = 2) -> str:
    """Spell out what may be a label. A file's name, a large array and any other object are left out."""
    if isinstance(item, str):
        return "" if FILE_NAME.search(item) else item
    if isinstance(item, int | np.integer | np.bool_):
        return str(item)
    if isinstance(item, float | np.floating):
        return f"{item:.3g}"
    if isinstance(item, Tensor | np.ndarray) and item.ndim == 0:
        return _as_text(item.item())
    if depth and isinstance(item, list | tuple | dict) and len(item) <= MAX_VALUES_OF_ITEM:
        return " ".join(_as_text(each, depth - 1) for each in (item.values() if isinstance(item, dict) else item))
    return ""
