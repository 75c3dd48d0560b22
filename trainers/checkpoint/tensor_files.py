"""Reading and writing safetensors files without a second copy of all their tensors in memory."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from .encoding import tensor_bytes

LENGTH_BYTES = 8  # A file begins with the length of its JSON header. The tensors' bytes follow that header.
MAX_MAPPED_BYTES = 2**25


def safetensors_chunks(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """Yield the contents of a file, one tensor at a time.

    safetensors' own writer first gathers all tensors on the CPU, and refuses tied weights and channels_last.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # This keeps every tensor aligned.
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        end = offset + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(LENGTH_BYTES, "little") + text
    for name in names:
        yield tensor_bytes(tensors[name])


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Ask safetensors what it calls a dtype."""
    file = safetensors.torch.save({"example": torch.empty(1, dtype=dtype, device="cpu")})
    length = int.from_bytes(file[:LENGTH_BYTES], "little")
    return json.loads(file[LENGTH_BYTES:][:length])["example"]["dtype"]


def read_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the header. The tensors are copies, so the file may be replaced afterwards."""
    with safe_open(file, "pt") as stored:
        unread = list(reversed(stored.keys()))
        header = stored.metadata() or {}

    tensors = {}
    while unread:
        # What has been read of an open file counts as this process's memory, so it is closed now and then.
        with safe_open(file, "pt") as stored:
            mapped_bytes = 0
            while unread and mapped_bytes < MAX_MAPPED_BYTES:
                name = unread.pop()
                tensors[name] = stored.get_tensor(name).clone()
                mapped_bytes += tensors[name].nbytes
    return tensors, header
