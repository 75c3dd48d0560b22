"""MNIST's file format: four magic bytes, the last of which is the number of axes, then the shape, then the values."""

import gzip
import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .limits import require_within

UNSIGNED_BYTES = b"\0\0\x08"
GZIP_MAGIC = b"\x1f\x8b"
PIECE_BYTES = 2**20


def read_idx(file: Path) -> np.ndarray:
    with file.open("rb") as plain:
        is_compressed = plain.peek(2).startswith(GZIP_MAGIC)
        stream = gzip.open(plain) if is_compressed else plain  # noqa: SIM115
        magic = stream.read(4)
        if len(magic) < 4 or magic[:3] != UNSIGNED_BYTES:
            raise ValueError("not an IDX file of unsigned bytes")
        num_axes = magic[3]
        shape_bytes = stream.read(4 * num_axes)
        if len(shape_bytes) < 4 * num_axes:
            raise ValueError("not an IDX file of unsigned bytes")
        shape = np.frombuffer(shape_bytes, ">u4").tolist()
        size = math.prod(shape)
        require_within(size, "bytes of arrays")
        # Reading in pieces takes only as much memory as the file holds, whatever its header says.
        raw = bytearray()
        while len(raw) <= size:
            piece = stream.read(PIECE_BYTES)
            if not piece:
                break
            raw += piece
    if len(raw) < size:
        raise ValueError(f"it is cut short: its header promises {size} values, but it holds {len(raw)}")
    if len(raw) > size:
        raise ValueError(f"its header promises {size} values, but it holds more")
    if not shape or 0 in shape:
        raise ValueError("it holds no samples")
    return np.frombuffer(raw, np.uint8).reshape(shape)


def write_idx(file: Path, values: ArrayLike) -> None:
    array = np.asarray(values, np.uint8)
    magic = UNSIGNED_BYTES + bytes([array.ndim])
    shape_bytes = np.array(array.shape, ">u4").tobytes()
    file.write_bytes(magic + shape_bytes + array.tobytes())
