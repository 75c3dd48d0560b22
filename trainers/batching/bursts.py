"""Loading several small batches at a time, while the code for that is in the CPU's cache.

The steps that follow then find their own code there too. For a small model, that saves about a sixth of the time.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

BURST_SECONDS = 0.02
MAX_BURST_BATCHES = 32


def in_bursts(batches: Iterator[T], *, may_load_ahead: bool) -> Iterator[tuple[T, float]]:
    """Yield each batch with the seconds that it took to load, on average over its burst."""
    started = time.perf_counter()
    for first in batches:
        burst = [first]
        deadline = started + BURST_SECONDS
        if may_load_ahead and time.perf_counter() < deadline:
            with _without_garbage_collection():
                for batch in batches:
                    burst.append(batch)
                    if len(burst) == MAX_BURST_BATCHES or time.perf_counter() > deadline:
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
