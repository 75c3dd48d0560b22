"""Nested Python values as JSON plus a flat dict of tensors, which is what a safetensors file can hold."""

import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class CannotEncode(TypeError):
    """The value holds an object that only pickling could store, and loading a pickle would run code."""


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Put the tensors into `tensors`, uncopied, and mark what JSON would lose, such as tuples and numbers as keys."""
    if isinstance(value, Tensor) and not is_opaque(value):
        return _encode_tensor(value, path, tensors)
    if type(value) is list and _holds_only_scalars(value):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {"numpy": _encode_tensor(torch.from_numpy(np.array(value)), path, tensors)}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, f"{path}/key", tensors), encode(item, f"{path}/{key}", tensors)] for key, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple | set | deque):
        items = [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        return {"tuple": items} if isinstance(value, tuple) else {"set": items}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise CannotEncode(f"a {type(value).__name__}")


def _holds_only_scalars(items: Iterable[Any]) -> bool:
    """A long history of losses then needs no call for each number."""
    return set(map(type, items)) <= {str, int, float, bool}


def _encode_tensor(tensor: Tensor, path: str, tensors: dict[str, Tensor]) -> Any:
    if tensor.is_sparse:  # The momentum of a sparse embedding is sparse too.
        fields = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
        return {"sparse": encode(fields, path, tensors)}
    if tensor.is_complex():
        return {"complex": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), path, tensors)}
    while path in tensors:  # The keys 1 and "1" give the same path.
        path += "'"
    tensors[path] = tensor.detach()
    return {"tensor": path}


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": path}:
            return tensors[path]
        case {"sparse": fields}:
            indices, values, shape, is_coalesced = decode(fields, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        case {"complex": pairs}:
            return torch.view_as_complex(decode(pairs, tensors))
        case {"numpy": array}:
            return decode(array, tensors).numpy()[()]  # The empty index turns an array without axes into a scalar.
        case {"dict": pairs}:
            return {decode(key, tensors): decode(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(decode(items, tensors))
        case {"set": items}:
            return set(decode(items, tensors))
        case {"deque": items, "maxlen": maxlen}:
            return deque(decode(items, tensors), maxlen)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case list():
            return value if _holds_only_scalars(value) else [decode(item, tensors) for item in value]
    return value


def can_encode(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not is_opaque(value)
    if isinstance(value, Mapping):
        return all(map(can_encode, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return _holds_only_scalars(value) or all(map(can_encode, value))
    try:
        encode(value, "", {})
    except CannotEncode:
        return False
    return True


def is_opaque(tensor: Tensor) -> bool:
    """Whether its values cannot be read as one block of numbers."""
    return tensor.is_nested or tensor.is_quantized


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose values can be compared and written in place."""
    return tensor.layout == torch.strided and not tensor.is_meta and not is_opaque(tensor)


def cpu_copy(tensor: Tensor) -> Tensor:
    """Return a copy that is on the CPU and contiguous."""
    if tensor.layout != torch.strided:
        return tensor.detach().to("cpu", copy=True)
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def tensor_checksum(tensor: Tensor) -> int:
    """Return a CRC of a tensor's values, which changes if a single bit does."""
    return zlib.crc32(tensor_bytes(tensor))


def tensor_bytes(tensor: Tensor) -> bytes | memoryview:
    """Return a tensor's values in row-major order, whatever its layout and its device."""
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
    flat = values.as_strided([values.numel()], [1])  # A single value is contiguous with any stride.
    return flat.view(torch.uint8).numpy().data if len(flat) else b""
