"""What decides speed on a real card: how often the host waits for it, the collectives, and the bytes to the host."""

import ctypes
from collections import Counter
from contextlib import contextmanager

RUNTIME = ctypes.CDLL("libcuda.so.1")

_totals = Counter()
_waits_in_runtime = ctypes.c_long.in_dll(RUNTIME, "waits")  # Such as those of `torch.cuda.synchronize`.


def add(**counts):
    _totals.update(counts)


def totals():
    return _totals + Counter(waits=_waits_in_runtime.value)


@contextmanager
def counting():
    """Yield a Counter, which has "waits", "collectives" and "bytes_to_host" once the context has ended."""
    counts = Counter()
    before = totals()
    yield counts
    counts.update(totals() - before)


@contextmanager
def not_counted():
    """For the copies and waits that only the simulation needs."""
    with counting() as counts:
        yield
    _totals.subtract(counts)
