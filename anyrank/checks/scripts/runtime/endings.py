"""Noting how a process of the script has ended, and the crashes that it has outlived."""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from anyrank.checks.pretend.devices import asking_frame
from anyrank.scripts.patching import wrap
from anyrank.scripts.status import Ending, describe_failure
from anyrank.trainers.locations import error_location, is_user_frame

from .loaders import validation_scores
from .recorder import recorder

# A script may leave its loop on purpose with one of these, or with an exception of its own.
WAYS_TO_LEAVE = (StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit)

_steps_at_try: dict[tuple[CodeType, int], int] = {}


def install() -> None:
    wrap(os, "_exit", _exit_at_once)
    wrap(threading, "excepthook", _end_of_failed_thread)


def wait_for_threads_and_children() -> None:
    """Python does this before it exits, and the script may well train in one of them."""
    threading._shutdown()  # type: ignore[attr-defined]
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def _exit_at_once(real: Any, status: int) -> None:
    if status == 0 and is_user_frame(asking_frame()):
        _finish()
    real(status)


def _end_of_failed_thread(real: Any, args: Any) -> None:
    if args.exc_type is not SystemExit and error_location(args.exc_value):
        _note_outlived(args.exc_value)
    real(args)


def note_try(line: int) -> None:
    _steps_at_try[sys._getframe(1).f_code, line] = recorder.record.steps


def note_caught_exception(line: int) -> None:
    """A `try` around the training is there to log a crash. One around an import or a file is part of the plan."""
    error = sys.exception()
    assert error is not None
    has_trained = recorder.record.steps > _steps_at_try[sys._getframe(1).f_code, line]
    is_planned = isinstance(error, WAYS_TO_LEAVE) or type(error).__module__ in ("__main__", "__mp_main__")
    if has_trained and not is_planned:
        _note_outlived(error)


def _note_outlived(error: BaseException) -> None:
    """The script goes on, but the rest of its work has not been checked."""
    recorder.record.failure = recorder.record.failure or describe_failure(error)


@contextmanager
def recording_the_end() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        if error.code in (0, None):
            _finish()
        else:
            # mp.spawn and Hydra catch the exception, and exit while they handle it.
            recorder.end(Ending.FAILED, describe_failure(error.__context__ or error))
        raise
    except BaseException as error:
        recorder.end(Ending.FAILED, describe_failure(error))
        raise
    else:
        _finish()


def _finish() -> None:
    validation_scores.judge()
    recorder.end(Ending.FINISHED)
