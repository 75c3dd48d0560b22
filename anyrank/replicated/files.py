"""Only rank 0 changes files. The ranks meet around each change, so the script can read back what it wrote.

Reading needs no help, since the files stand still between two meetings. A file that the other ranks open for writing
is a nameless temporary one.
"""

import itertools
import os
import posix
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from anyrank.trainers.invariance.splitting.call_probe import CannotSplit

from .callers import SELF_SUFFICIENT, is_called_by_script, is_called_through
from .calls import calls
from .drift import drift
from .joins import join_all_deferred
from .meetings import meetings
from .once import once

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
NAMELESS = getattr(os, "O_TMPFILE", -1)
DEVICES = ("/dev/null", "/dev/std", "/dev/tty", "/dev/fd/", "/proc/")
ROTATING_LOGS = ("logging.handlers", "loguru")  # When they start a new file depends on the rank's own clock.

_open_files: weakref.WeakSet[Any] = weakref.WeakSet()
_written_paths: set[str] = set()


def change(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function that changes files, or anything else outside of the process."""
    if meetings.is_leader and not meetings.is_in_step():
        return real(*args, **kwargs)
    if is_called_through(SELF_SUFFICIENT):
        return real(*args, **kwargs)
    if _is_a_meeting(what):
        return once(what, partial(real, *args, **kwargs))
    return real(*args, **kwargs) if meetings.is_leader else None


def save(real: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `torch.save`, which may also be given a buffer, or a file that is open already."""
    if not isinstance(f, str | os.PathLike):
        return real(obj, f, *args, **kwargs)
    if _may_meet():
        join_all_deferred()  # Rank 0 saves alone, so it must have all rows.
        drift.compare()  # Weights that have drifted must not be saved.
    return change("torch.save", real, obj, f, *args, **kwargs)


def lock(_what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for taking a lock on a file. With the script's own, one rank would keep the others from a meeting."""
    if meetings.is_leader or not is_called_by_script("filelock"):
        return real(*args, **kwargs)
    return nullcontext()


def wait(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function that waits for a thread or a process. Only that of rank 0 has really written."""
    result = real(*args, **kwargs)
    has_timeout = what.endswith(("join", "result")) and (len(args) > 1 or bool(kwargs))
    if not has_timeout and is_called_by_script() and _may_meet():
        meetings.meet(what)
    return result


def _is_a_meeting(what: str) -> bool:
    if not meetings.is_in_step() or is_called_through(ROTATING_LOGS):
        return False
    if calls.is_running:
        raise CannotSplit(f"it calls {what}")
    return True


def _may_meet() -> bool:
    return meetings.is_in_step() and not calls.is_running and not is_called_through(SELF_SUFFICIENT + ROTATING_LOGS)


def open_file(real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """Stands in for `open`. A file that is to be written is opened through `os.open`."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    if not isinstance(mode, str) or not set(mode) & set("wax+"):
        if is_path and _written_paths and _absolute(file) in _written_paths and _may_meet():
            meetings.meet("a read of what the script wrote")  # Rank 0 may be behind, and about to flush it.
        return real(file, mode, *args, **kwargs)
    if is_path and not kwargs.get("opener") and len(args) < 6:
        kwargs["opener"] = partial(os.open, mode=0o666)
    opened = real(file, mode, *args, **kwargs)
    if _may_meet():
        _meet_at_close(opened)
    return opened


def _meet_at_close(file: Any) -> None:
    """A text file and a buffer end by closing their raw file, also if the script just lets go of them."""
    binary = getattr(file, "buffer", file)
    raw = getattr(binary, "raw", binary)
    reference = weakref.ref(raw)

    def close() -> None:
        raw = reference()
        if raw is not None and not raw.closed:
            type(raw).close(raw)
            if _may_meet():
                meetings.meet("the closing of a file")

    raw.close = close
    _open_files.add(file)


def flush_open_files() -> None:
    for file in list(_open_files):
        with suppress(Exception):
            file.flush()


def open_descriptor(real: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    """Stands in for `os.open`."""
    open_really = partial(real, path, flags, *args, **kwargs)
    if not flags & WRITING_FLAGS or flags & NAMELESS == NAMELESS or (meetings.is_leader and not meetings.is_in_step()):
        return open_really()
    if os.fsdecode(path).startswith(DEVICES) or is_called_through(SELF_SUFFICIENT):
        return open_really()
    if not _is_a_meeting("open"):
        return open_really() if meetings.is_leader else _stand_in(real, path, flags)

    _written_paths.add(_absolute(path))
    descriptor = once("open", open_really, may_draw=False)
    if not meetings.is_leader:
        descriptor = _stand_in(real, path, flags)
    if not flags & (os.O_TRUNC | os.O_EXCL):
        meetings.meet("the start of a file's update")  # Rank 0 must not change it before the others have copied it.
    return descriptor


def _stand_in(real_open: Callable[..., int], path: Any, flags: int) -> int:
    name = Path(tempfile.gettempdir(), f"anyrank-{secrets.token_hex()}")
    descriptor = real_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL | (flags & os.O_APPEND), 0o600)
    posix.unlink(name)  # This is `os.unlink` under a name that is not replaced.
    if not flags & (os.O_TRUNC | os.O_EXCL):
        with suppress(OSError), FileIO(path) as original, FileIO(descriptor, "w", closefd=False) as copy:
            if flags & os.O_RDWR:
                shutil.copyfileobj(original, copy)
            else:
                copy.truncate(original.seek(0, os.SEEK_END))
            copy.seek(0)
    return descriptor


def temporary_names(real: Callable[[], Iterator[str]]) -> Iterator[str]:
    """Stands in for the source of tempfile's names, so that a temporary file is a file like any other."""
    if not _may_meet():
        return real()
    return (once("a temporary name", partial(next, real()), may_draw=False) for _ in itertools.count())


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100
