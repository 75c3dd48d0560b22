"""How each process of a script tells the command where it is, and how it has ended."""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from anyrank.trainers.locations import SourceLocation, error_location, is_user_frame

from .sandbox.plan import Plan

SECONDS_BETWEEN_SAVES = 0.5
RECORDS_FOLDER = "records"  # It lies in the scratch folder.


class Ending(Enum):
    FINISHED = auto()
    STOPPED = auto()  # It took enough steps, or another rank did.
    FAILED = auto()
    NEEDS_TORCHRUN = auto()
    NEEDS_PYTHON = auto()


class Failure(NamedTuple):
    """An exception that ended a process, or its exit with an error status."""

    type_name: str
    message: str
    location: SourceLocation | None
    details: str = ""  # The traceback.
    time: float = 0.0


@dataclass
class Status:
    """A process saves its record twice a second, so that one that hangs leaves one too. A subclass holds more."""

    top_level_index: int | None = None  # Its number among the processes that the command started, and not the script.
    rank: int | None = None
    group: str = ""  # The same for all ranks that have joined one another.
    ending: Ending | None = None
    failure: Failure | None = None
    location: SourceLocation | None = None  # The line that was running when the record was saved.
    idle_seconds: float = 0.0  # How long ago torch last computed something.

    @property
    def is_top_level(self) -> bool:
        return self.top_level_index is not None


RecordType = TypeVar("RecordType", bound=Status)


class Reporter(Generic[RecordType]):
    """Saves the record of the process that it is in."""

    def keep_reporting(self, record: RecordType, plan: Plan) -> None:
        self.record = record
        self.plan = plan
        self.last_operation_time = time.monotonic()
        self.on_end: Callable[[Ending], None] = lambda ending: None
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_saving, daemon=True).start()

    def end(self, ending: Ending, failure: Failure | None = None) -> None:
        if self.record.ending is None:
            self.on_end(ending)
            self.record.failure = self.record.failure or failure
            self.record.ending = ending
            self.save()

    def stop(self, ending: Ending = Ending.STOPPED) -> NoReturn:
        """End the script here, and wait to be killed. An exception would not do, since the script may catch it."""
        self.end(ending)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        while True:
            time.sleep(60)

    def save(self) -> None:
        file = self.plan.scratch / RECORDS_FOLDER / f"{os.getpid()}.pickle"
        with self._lock:
            unfinished = file.with_suffix(".tmp")
            unfinished.write_bytes(pickle.dumps(self.record))
            unfinished.replace(file)

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_SAVES)
            if self.record.ending is None:
                self.record.location = main_thread_location()
                self.record.idle_seconds = time.monotonic() - self.last_operation_time
                with suppress(RuntimeError, OSError):  # The script may change a dict while it is being saved.
                    self.save()


def main_thread_location() -> SourceLocation | None:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, line in traceback.walk_stack(innermost):
        if is_user_frame(frame) and frame.f_code.co_filename != "<string>":
            return SourceLocation(frame.f_code.co_filename, line)
    return None


def read_records(folder: Path) -> list[Any]:
    """Return the latest record of each process, in the order of their ids."""
    files = sorted(folder.glob("*.pickle"), key=lambda file: int(file.stem))
    return [pickle.loads(file.read_bytes()) for file in files]


def describe_failure(error: BaseException) -> Failure:
    # The user's frames tell the story, and the last frame tells where a library gave up.
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _is_plumbing(frame)]
    shown = [entry for entry in frames if is_user_frame(entry[0]) or entry is frames[-1]]
    details = [*traceback.StackSummary.extract(shown).format(), *traceback.format_exception_only(error)]
    location = error_location(error)
    if isinstance(error, SyntaxError) and error.filename:
        location = SourceLocation(error.filename, error.lineno or 1)
    return Failure(type(error).__name__, str(error), location, "".join(details), time.time())


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("anyrank.checks", "anyrank.scripts", "contextlib"))
