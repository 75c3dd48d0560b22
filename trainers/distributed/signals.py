"""Signals that ask a job to stop. A handler only notes the signal, and the ranks then agree on a step to stop at."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import parent_process
from types import FrameType

STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
CAN_IDENTIFY_SENDER = hasattr(signal, "sigtimedwait")  # This is true on Linux.


class StopRequest:
    """Holds the first stop signal that arrives. A second Ctrl-C quits at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._received_at = 0.0
        self._count = 0

    def listen(self) -> None:
        handle_stop_signals(self._handle)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._count += 1
        if self.signal is None:
            # A copy of this signal may interrupt the handler itself, and must then find the time already noted.
            self._received_at = time.monotonic()
            self.signal = number
        elif number == signal.SIGINT and not self._may_be_passed_on():
            raise KeyboardInterrupt

    def _may_be_passed_on(self) -> bool:
        """One Ctrl-C may arrive twice: from the terminal, and from the launcher. A busy machine delays the second."""
        seconds = time.monotonic() - self._received_at
        expects_copy = "ANYRANK_LAUNCHER" in os.environ and self._count == 2
        return seconds < (5 if expects_copy else 1)


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        for number in STOP_SIGNALS:
            signal.signal(number, handler)


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def watch_signals() -> Iterator[Callable[[], bytes]]:
    """Yield a function that returns the numbers of the signals that have arrived since its last call.

    Python runs a handler only when the main thread is free, and not while it waits in a collective. This function
    learns of a signal at once, in any thread.
    """
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)

    def received() -> bytes:
        try:
            return reader.recv(64)
        except OSError:
            return b""

    with reader, writer, ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        yield received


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
