"""One bound on the memory of all threads that decode files.

A decoder reserves memory as soon as a header has told it the file's size, and waits there until enough is free.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

BUDGET_BYTES = 2**31

_changed = threading.Condition()
_reserved: dict[int, int] = {}  # The bytes of each thread that is inside `decoding`.


@contextmanager
def decoding() -> Iterator[None]:
    """What this thread reserves inside the block is free again after it."""
    thread = threading.get_ident()
    with _changed:
        _reserved[thread] = 0
    try:
        yield
    finally:
        with _changed:
            del _reserved[thread]
            _changed.notify_all()


def reserve(num_bytes: int) -> None:
    """Wait until this thread may use `num_bytes` more. A file that needs more than the budget is decoded alone."""
    thread = threading.get_ident()
    with _changed:
        if thread not in _reserved:
            return
        needed = min(_reserved[thread] + num_bytes, BUDGET_BYTES)
        # Two threads that both wait for more would wait for ever if they kept what they have.
        if _reserved[thread]:
            _reserved[thread] = 0
            _changed.notify_all()
        _changed.wait_for(lambda: sum(_reserved.values()) + needed <= BUDGET_BYTES)
        _reserved[thread] = needed
