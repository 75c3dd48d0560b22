"""A DataLoader's workers must outlive a signal to stop, but not their rank. This needs no torch."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import parent_process

STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
CAN_IDENTIFY_SENDER = hasattr(signal, "sigtimedwait")  # This is true on Linux.


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block the stop signals in this thread for a moment, so that DataLoader workers started meanwhile inherit that.

    Schedulers signal every process of a job, and a worker's death would crash its rank before the rank could save.
    """
    if not CAN_IDENTIFY_SENDER:
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_with_parent() -> None:
    """Make a DataLoader worker exit when its rank dies, or when that rank itself sends SIGTERM."""
    parent = parent_process()

    def wait_for_parent() -> None:
        while parent and os.getppid() == parent.pid:
            received = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if received and received.si_pid == parent.pid:
                break
        os._exit(0)

    if CAN_IDENTIFY_SENDER:
        threading.Thread(target=wait_for_parent, daemon=True).start()
