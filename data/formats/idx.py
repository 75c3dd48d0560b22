"""MNIST's file format."""

import gzip
import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .limits import require_within

UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(file: Path) -> np.ndarray:
    with file.open("rb") as plain:
        stream = gzip.open(plain) if plain.peek(2).startswith(b"\x1f\x8b") else plain  # noqa: SIM115
        magic = stream.read(4)
        if len(magic) < 4 or magic[:3] != UNSIGNED_BYTES or len(sides := stream.read(4 * magic[3])) < 4 * magic[3]:
            raise ValueError("not an IDX file of unsigned bytes")
        shape = np.frombuffer(sides, ">u4").tolist()
        require_within(size := math.prod(shape), "bytes of arrays")
        raw = stream.read(size + 1)
    if len(raw) != size:
        raise ValueError(f"its header promises {size} values, but it holds {len(raw) if len(raw) < size else 'more'}")
    if not shape or 0 in shape:
        raise ValueError("it holds no samples")
    return np.frombuffer(raw, np.uint8).reshape(shape)


def write_idx(file: Path, values: ArrayLike) -> None:
    array = np.asarray(values, np.uint8)
    file.write_bytes(UNSIGNED_BYTES + bytes([array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())
