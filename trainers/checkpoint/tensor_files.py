"""Reading and writing safetensors files without a second copy of all their tensors in memory."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..state.encoding import tensor_bytes

LENGTH_BYTES = 8  # A file begins with the length of its JSON header. The tensors' bytes follow that header.


def safetensors_chunks(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """Yield the contents of a file, one tensor at a time.

    safetensors' own writer first gathers all tensors on the CPU, and refuses tied weights and channels_last.
    """
    header, positions = safetensors_layout(tensors, metadata)
    yield header
    for name in positions:
        yield tensor_bytes(tensors[name])


def safetensors_layout(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Return the start of a file, and the position in it of each tensor."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offsets = {}
    end = 0
    for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):  # This keeps every tensor aligned.
        tensor = tensors[name]
        offsets[name] = end
        end += tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _name_of(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [offsets[name], end],
        }

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return start, {name: len(start) + offset for name, offset in offsets.items()}


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Ask safetensors what it calls a dtype."""
    file = safetensors.torch.save({"example": torch.empty(1, dtype=dtype, device="cpu")})
    length = int.from_bytes(file[:LENGTH_BYTES], "little")
    return json.loads(file[LENGTH_BYTES:][:length])["example"]["dtype"]


@cache
def _dtypes_by_name() -> dict[str, torch.dtype]:
    dtypes = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # safetensors lacks some.
            dtypes[_name_of(dtype)] = dtype
    return dtypes


def read_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the header's metadata. Raises ValueError if the file is damaged.

    safetensors' own reader refuses a header of over 100 MB, which a recipe's Python state can reach.
    """
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        data_bytes = file.stat().st_size - LENGTH_BYTES - length
        if data_bytes < 0:
            raise ValueError("it is cut short, or is no safetensors file")
        try:
            header = json.loads(stream.read(length))
            metadata = dict(header.pop("__metadata__", None) or {})
            in_file_order = sorted(header, key=lambda name: header[name]["data_offsets"])
            tensors = {}
            position = 0
            for name in in_file_order:
                tensors[name] = _read_tensor(stream, header[name], position, data_bytes)
                position += tensors[name].nbytes
        except (KeyError, TypeError, AttributeError, RuntimeError):
            raise ValueError("its header is damaged") from None
    return dict(sorted(tensors.items())), metadata


def _read_tensor(stream: BufferedReader, entry: Mapping[str, Any], position: int, data_bytes: int) -> Tensor:
    dtype = _dtypes_by_name()[entry["dtype"]]
    end = position + math.prod(entry["shape"]) * dtype.itemsize
    if entry["data_offsets"] != [position, end] or end > data_bytes:
        raise ValueError("it is cut short, or its header is damaged")
    tensor = torch.empty(entry["shape"], dtype=dtype, device="cpu")
    if tensor.numel():
        stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
