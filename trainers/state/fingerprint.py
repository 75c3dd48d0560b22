"""Telling whether a value has changed, without keeping a copy of it."""

import io
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from .checksums import checksum
from .encoding import is_opaque
from .scopes import COLLECTIONS, GENERATORS, get_generator_state

MAX_HASHED_BYTES = 2**26  # A larger tensor or array is judged by its identity and its count of in-place changes.


def fingerprint(value: Any, depth: int = 6) -> Any:
    """Return something small that changes when `value` does. Any other object than plain data counts by identity."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    if isinstance(value, nn.Parameter) or depth == 0:
        return id(value)
    if isinstance(value, Tensor):
        is_large = value.numel() * value.element_size() > MAX_HASHED_BYTES
        return (id(value), value._version) if is_large or value.is_meta or is_opaque(value) else checksum(value)
    if isinstance(value, np.ndarray):
        return id(value) if value.nbytes > MAX_HASHED_BYTES else zlib.crc32(value.tobytes())
    if isinstance(value, GENERATORS):
        state = get_generator_state(value)
        return checksum(state) if isinstance(state, Tensor) else zlib.crc32(pickle.dumps(state))
    if isinstance(value, dict):
        return fingerprint(list(value.items()), depth)
    if isinstance(value, COLLECTIONS):
        return hash(tuple(fingerprint(item, depth - 1) for item in value))
    return id(value)


def is_iterator(value: Any) -> bool:
    """An iterator, such as `itertools.count()`, has a position that can be neither read nor put back."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)
