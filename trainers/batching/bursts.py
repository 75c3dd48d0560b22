"""Loading several small batches at a time, while the code for that is in the CPU's cache.

The steps that follow then find their own code there too. For a small model, that saves up to a sixth of the time.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from .nested import tensors_in

T = TypeVar("T")

BURST_SECONDS = 0.1
MAX_BURST_BATCHES = 32
MAX_BURST_BYTES = 2**24


def in_bursts(batches: Iterator[T], data_of: Callable[[T], Any], *, may_load_ahead: bool) -> Iterator[tuple[T, float]]:
    """Yield each batch with the seconds that it took to load, on average over its burst."""
    started = time.perf_counter()
    for first in batches:
        burst = [first]
        deadline = started + BURST_SECONDS
        if may_load_ahead and time.perf_counter() < deadline:
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(data_of(first)))
            count = min(MAX_BURST_BATCHES, MAX_BURST_BYTES // max(size, 1))
            with _without_garbage_collection():
                for batch in islice(batches, max(count - 1, 0)):
                    burst.append(batch)
                    if time.perf_counter() > deadline:
                        break

        seconds = (time.perf_counter() - started) / len(burst)
        for batch in burst:
            yield batch, seconds
        started = time.perf_counter()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Each sample is a few objects that die soon. So many would set the collector off, with nothing to find."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
