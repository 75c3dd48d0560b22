"""The system calls of Linux that Python's `os` lacks. The names of the constants are those of the manual pages."""

import ctypes
import os
import struct
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000

PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 1

# The C library may have no function for these. Their numbers are the same on all common processors.
SYSTEM_CALL_NUMBERS = {
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}

LIBC = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None


def call(name: str, *args: int | bytes | None) -> int:
    """Make a system call, and raise OSError if it fails."""
    values = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    if name in SYSTEM_CALL_NUMBERS:
        values.insert(0, ctypes.c_long(SYSTEM_CALL_NUMBERS[name]))
    result = getattr(LIBC, "syscall" if name in SYSTEM_CALL_NUMBERS else name)(*values)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def mount(file_system: str, target: Path, options: str = "") -> None:
    call("mount", file_system.encode(), bytes(target), file_system.encode(), 0, options.encode())


def bind(source: Path, target: Path) -> None:
    """Show a file or a folder at `target` too, without the mounts below it."""
    call("mount", bytes(source), bytes(target), None, MS_BIND, None)


def bind_read_only(source: Path, target: Path) -> None:
    """Show a file or a folder at `target` too, with the mounts below it."""
    call("mount", bytes(source), bytes(target), None, MS_BIND | MS_REC, None)
    attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("mount_setattr", AT_FDCWD, bytes(target), AT_RECURSIVE, attributes, len(attributes))


def make_mounts_private() -> None:
    """After this, a disk that is mounted outside of the namespace does not appear inside it."""
    call("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)
