"""Errors and warnings that are shown as a sentence instead of a traceback."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm


class RunError(RuntimeError):
    """The run cannot go on. The message names the cause and the fix."""

    status = 1


class UsageError(RunError):
    """The options, the data or the launch are wrong."""

    status = 2


class Pause(Exception):
    """Raised on all ranks at the same step, at a point from which the run can resume. The run is then saved."""


class StopForSignal(Pause):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopWithError(Pause):
    """A pause after which the job fails with `error`."""

    def __init__(self, error: RunError) -> None:
        super().__init__(str(error))
        self.error = error


class RecipeWarning(UserWarning):
    """Something that a recipe's author should know. A run shows it once, and keeps it in its summary."""


def another_run(changes: Iterable[str]) -> UsageError:
    return UsageError(
        f"Cannot resume, since this would be another run: {'; '.join(changes)}. "
        "Undo that, or start afresh with another --out."
    )


def warn(text: str) -> None:
    write_line(f"anyrank: warning: {text}", sys.stderr)


def write_line(text: str, stream: TextIO) -> None:
    """Print a line without breaking the progress bar."""
    try:
        tqdm.write(text, file=stream)
        stream.flush()
    except OSError:
        # The disk behind the output may be full, or Ctrl-C may have ended a `tee`. The run must still go on and save.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


UNREPEATABLE = "The same samples give another result here each time, so several processes cannot agree on it."
DRAW_REPEATABLY = (
    "Draw from the global generators of torch, NumPy or `random`, or from one that is made with the model."
)


class UnrepeatableResult(UsageError):
    """A loss takes its noise from the clock or the system. No way to split its work gives one result."""

    def __init__(self, location: Any) -> None:
        super().__init__(f"{location}: {UNREPEATABLE} {DRAW_REPEATABLY}")
        self.location = location

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)
