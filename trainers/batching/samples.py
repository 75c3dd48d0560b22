"""Collating, copying, pickling and comparing samples."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data._utils.collate import collate, default_collate_fn_map  # torch's manual shows this import.

from .rng import make_key

MAX_SMALL_ARRAY_BYTES = 2**14
NUMPY_TYPES = (np.ndarray, np.float32, np.float64, np.int64)


class Rows(NamedTuple):
    """One or more samples that are collated already. It stands for all of them in a list of samples."""

    batch: Any


def collate_samples(samples: Sequence[Any]) -> Any:
    """Return what torch's `default_collate` does."""
    if not isinstance(samples[0], Rows):
        return collate(samples, collate_fn_map=default_collate_fn_map | dict.fromkeys(NUMPY_TYPES, _stack_arrays))
    if len(samples) == 1:
        return samples[0].batch
    batches = [rows.batch for rows in samples]
    return tree_map(_concatenate, *batches, is_leaf=_is_column_of_one)


def _is_column_of_one(value: Any) -> bool:
    """A tuple of one array is a batch with a single column."""
    if not isinstance(value, list | tuple) or len(value) != 1:
        return False
    return isinstance(value, list) or not isinstance(value[0], Tensor | np.ndarray | list | tuple | dict)


def _stack_arrays(arrays: Sequence[Any], *, collate_fn_map: Any) -> Any:
    """torch makes a tensor of each array first, which for short rows takes most of the time."""
    first = arrays[0]
    is_small = first.ndim <= 2 and first.nbytes <= MAX_SMALL_ARRAY_BYTES and first.dtype.kind in "biuf"
    if is_small and len(set(map(type, arrays))) == 1 and len(set(map(attrgetter("dtype"), arrays))) == 1:
        with suppress(ValueError):  # The shapes differ, which torch explains.
            return torch.from_numpy(np.array(arrays))
    return collate(arrays, collate_fn_map=default_collate_fn_map)


def _concatenate(*columns: Any) -> Any:
    if isinstance(columns[0], Tensor):
        return torch.cat(columns)
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    if isinstance(columns[0], list | tuple):
        return type(columns[0])(chain.from_iterable(columns))
    if any(column != columns[0] for column in columns):
        raise TypeError(f"A {type(columns[0]).__name__} from `__getitems__` has no row for each sample.")
    return columns[0]


def copy_of_sample(sample: Any) -> Any:
    """Like `deepcopy`, which for a row of a large tensor would copy that whole tensor."""
    with _CopyingOnlyViews():
        return deepcopy(sample)


class _CopyingOnlyViews(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))


def pickle_samples(samples: Any) -> bytes:
    """Return bytes for `pickle.loads`. Equal samples give equal bytes, and a row does not bring its whole table."""
    buffer = io.BytesIO()
    pickler = _SamplePickler(buffer, protocol=5)
    pickler.fast = True  # Otherwise the bytes would show which of two equal values are one object.
    pickler.dump(samples)
    return buffer.getvalue()


class _SamplePickler(pickle.Pickler):
    """The order of the axes in memory is kept. It decides that of the batch, and so how a convolution rounds."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            axes = np.argsort([-abs(stride) for stride in value.strides], kind="stable")
            return np.transpose, (np.ascontiguousarray(value.transpose(axes)), axes.argsort().tolist())
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized:
            dense = value.detach().clone()
            memory = dense.as_strided([dense.numel()], [1]).view(torch.uint8).cpu().numpy().tobytes()
            strides = None if dense.is_contiguous() else dense.stride()
            return _unpickle_tensor, (memory, dense.dtype, tuple(dense.shape), strides, dense.device.type)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return copy_of_sample(value).__reduce_ex__(5)
        return NotImplemented


def _unpickle_tensor(memory: bytes, dtype: torch.dtype, shape: Any, strides: Any, device: str) -> Tensor:
    flat = torch.frombuffer(bytearray(memory), dtype=dtype) if memory else torch.empty(0, dtype=dtype, device="cpu")
    return (flat.as_strided(shape, strides) if strides else flat.view(shape)).to(device)


def rough_checksum(sample: Any) -> str:
    """Only three digits of a float count, since transforms round differently from one machine to the next."""
    parts: list[Any] = []
    for leaf in tree_leaves(sample):
        if isinstance(leaf, str | bytes | int):
            parts.append(leaf)
            continue
        with suppress(TypeError, ValueError, RuntimeError):  # The leaf is neither a number nor an array.
            values = torch.as_tensor(leaf)
            parts.append(f"{values.double().abs().sum():.3g}" if values.is_floating_point() else int(values.sum()))
    return str(make_key(*parts))
