"""Signals that ask a job to stop. A handler only notes the signal, and the ranks then agree on a step to stop at."""

import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from anyrank.trainers.batching.workers import STOP_SIGNALS

# Nobody is there to press Ctrl-C again after these, so they end even a job that is stuck.
FINAL_SIGNALS = [number for number in STOP_SIGNALS if number.name in ("SIGTERM", "SIGHUP")]
QUIT_SIGNAL = getattr(signal, "SIGUSR2", None)  # With this, anyrank's launcher tells its ranks of a second Ctrl-C.
SECONDS_FOR_A_COPY = 0.3  # A wrapper such as `timeout` passes on a Ctrl-C that has come from the terminal already.


class StopRequest:
    """Holds the first stop signal that arrives. A second Ctrl-C quits at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._received_at = 0.0

    def listen(self) -> None:
        handle_stop_signals(self._handle)

    def note(self, number: int) -> bool:
        """Note a signal, and return whether it is a second Ctrl-C."""
        if self.signal is None:
            # A copy of this signal may interrupt the handler itself, and must then find the time already noted.
            self._received_at = time.monotonic()
            self.signal = number
        return number == signal.SIGINT and time.monotonic() - self._received_at > SECONDS_FOR_A_COPY

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.note(number) and not launcher_counts_presses():
            raise KeyboardInterrupt


def launcher_counts_presses() -> bool:
    """A rank of anyrank's launcher gets each Ctrl-C once or twice: from the launcher, and perhaps from the terminal."""
    return "ANYRANK_LAUNCHER" in os.environ


def saves_on_ctrl_c() -> bool:
    """Until training begins, there is nothing to save."""
    return isinstance(getattr(signal.getsignal(signal.SIGINT), "__self__", None), StopRequest)


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        for number in STOP_SIGNALS:
            is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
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
            if launcher_counts_presses() and QUIT_SIGNAL:
                signal.signal(QUIT_SIGNAL, lambda number, frame: None)  # Only a signal with a handler is received.
                signal.signal(signal.SIGINT, _interrupt_once)
        yield received


def _interrupt_once(number: int, _frame: FrameType | None) -> None:
    """The launcher's copy of a Ctrl-C must not interrupt the rank while that tells the others why it ends."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Inside this context, printing does not fail when the terminal, or the `tee` behind a pipe, is gone.

    That happens just before SIGHUP arrives, and a `print` in the user's code would end the run before it could save.
    """

    def write_or_discard(file: io.FileIO, data: Any) -> int | None:
        try:
            return io.FileIO.write(file, data)
        except OSError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())
            return len(data)

    with ExitStack() as stack:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            file = getattr(stream.buffer, "raw", stream.buffer)
            if isinstance(file, io.FileIO):
                vars(file)["write"] = partial(write_or_discard, file)
                stack.callback(vars(file).pop, "write", None)
                stack.callback(stream.flush)
        yield
