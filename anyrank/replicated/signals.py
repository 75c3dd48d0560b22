"""Signals reach the script on all ranks at the same line, so that it may catch Ctrl-C and go on.

Only rank 0 listens. It keeps a signal until the next meeting. If none comes, it sends the others away and goes on
alone, which it can do since it holds all that they hold.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic  # Imported before it is replaced. In a handler, the script would pass for its caller.
from types import FrameType
from typing import Any

from .meetings import meetings

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
SHARED = [signal.Signals[name] for name in NAMES]
SECONDS_FOR_CTRL_C = 1
SECONDS_FOR_A_HANDLER = 10  # The script is likely to go on after its own handler, so the other ranks get more time.


class Signals:
    def __init__(self) -> None:
        self.is_busy: Callable[[], bool] = bool  # Whether a split call or a backward pass is running.
        self.go_on_alone: Callable[[], None] = lambda: None
        self._handlers: dict[int, Any] = {}  # The script's.
        self._pending: list[int] = []
        self._pending_since = 0.0
        self._handled: list[int] = []
        self._is_taken_at_once = False

    def set_handler(self, real: Any, number: int, handler: Any) -> Any:
        """This stands in for `signal.signal`."""
        if number not in SHARED:
            return real(number, handler)
        previous = real(number, self._on_signal if callable(handler) else handler)
        previous = self._handlers[number] if previous == self._on_signal else previous
        self._handlers[number] = handler
        return previous

    def get_handler(self, real: Any, number: int) -> Any:
        return self._handlers[number] if real(number) == self._on_signal else real(number)

    def take_pending(self) -> list[int]:
        pending, self._pending = self._pending, []
        return pending

    def take_handled(self) -> list[int]:
        handled, self._handled = self._handled, []
        return handled

    def handle(self, numbers: list[int]) -> None:
        for number in numbers:
            if callable(handler := self._handlers[number]):
                handler(number, sys._getframe())

    def repeat(self, numbers: list[int]) -> None:
        """Set the flags that rank 0's handlers have set. If one has raised an exception, that comes from rank 0."""
        for number in numbers:
            with suppress(BaseException):
                self.handle([number])

    @contextmanager
    def taken_at_once(self) -> Iterator[None]:
        """Rank 0 may wait for long while it works alone, as for a download. The others are at a known line then."""
        self._is_taken_at_once = True
        try:
            yield
        finally:
            self._is_taken_at_once = False

    def remind(self) -> None:
        """The watch calls this, to have the main thread look at a signal for which no meeting has come."""
        pending = list(self._pending)
        if pending and self._is_overdue(pending[0]):
            signal.pthread_kill(threading.main_thread().ident or 0, pending[0])

    def _is_overdue(self, number: int) -> bool:
        is_ctrl_c = self._handlers[number] is signal.default_int_handler
        limit = SECONDS_FOR_CTRL_C if is_ctrl_c else SECONDS_FOR_A_HANDLER
        is_between_meetings = not meetings.is_waiting and not meetings.is_alone and not self.is_busy()
        return is_between_meetings and monotonic() > self._pending_since + limit

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if meetings.has_ended:
            self._handlers[number](number, frame)
        elif not meetings.is_leader:
            return
        elif self._is_taken_at_once:
            self._pending = [each for each in self._pending if each != number]
            self._handled.append(number)
            self._handlers[number](number, frame)
        elif number not in self._pending:
            self._pending_since = monotonic()
            self._pending.append(number)
        elif self._is_overdue(number):
            self.go_on_alone()
            self.handle(self.take_pending())


signals = Signals()
