"""Where namespaces are forbidden, as in most containers, Landlock makes every write to the user's files fail.

So that a script can still save, it works in a copy of its folder. Large files and crowded folders are only links there.
"""

import errno
import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from . import linux
from .outputs import entries_of
from .overlay import SHARED_MEMORY
from .plan import CACHE_VARIABLES, Plan

# The versions of Landlock's interface that brought each ability.
VERSION_FOR_TRUNCATING = 3  # Linux 6.2. Before it, any file could still be emptied.
VERSION_FOR_PORTS = 4
VERSION_FOR_SCOPES = 6

CREATE_RULESET_VERSION = 1
RULE_PATH_BENEATH = 1
RULE_NET_PORT = 2
ACCESS_FS_WRITE_FILE = 1 << 1
ACCESS_FS_ANY_CHANGE = ACCESS_FS_WRITE_FILE | sum(1 << bit for bit in range(4, 15))  # From REMOVE_DIR to TRUNCATE.
ACCESS_NET_CONNECT_TCP = 1 << 1
SCOPE_SOCKETS_AND_SIGNALS = 0b11


def enter_landlock(plan: Plan) -> None:
    version = linux.call("landlock_create_ruleset", None, 0, CREATE_RULESET_VERSION)
    if version < VERSION_FOR_TRUNCATING:
        raise OSError(errno.ENOSYS, "it needs Linux 6.2")
    if any(output.is_relative_to(SHARED_MEMORY) for output in plan.outputs):
        raise OSError(errno.EINVAL, f"it cannot protect files in {SHARED_MEMORY}")

    guards_ports = version >= VERSION_FOR_PORTS and not plan.allows_uploads
    attributes = struct.pack(
        "3Q",
        ACCESS_FS_ANY_CHANGE,
        ACCESS_NET_CONNECT_TCP if guards_ports else 0,
        SCOPE_SOCKETS_AND_SIGNALS if version >= VERSION_FOR_SCOPES else 0,
    )
    ruleset = linux.call("landlock_create_ruleset", attributes, len(attributes), 0)
    _allow_folder(ruleset, plan.scratch, ACCESS_FS_ANY_CHANGE)
    _allow_folder(ruleset, SHARED_MEMORY, ACCESS_FS_ANY_CHANGE)  # Python's locks and torch's shared tensors live there.
    _allow_folder(ruleset, Path("/dev"), ACCESS_FS_WRITE_FILE)
    if guards_ports:
        _allow_ephemeral_ports(ruleset)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)

    _copy_outputs(plan)
    os.chdir(plan.inside(plan.working_folder))
    for name in ("HOME", "PWD", *CACHE_VARIABLES):
        if name in os.environ:
            os.environ[name] = plan.inside_argument(os.environ[name])


def _allow_folder(ruleset: int, folder: Path, access: int) -> None:
    descriptor = os.open(folder, os.O_PATH)
    linux.call("landlock_add_rule", ruleset, RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
    os.close(descriptor)


def _allow_ephemeral_ports(ruleset: int) -> None:
    """The ranks and the gateway listen on ports that the system chooses. Those of the web, ssh and so on are closed."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for port in range(first, last + 1):
        linux.call("landlock_add_rule", ruleset, RULE_NET_PORT, struct.pack("2Q", ACCESS_NET_CONNECT_TCP, port), 0)


def _copy_outputs(plan: Plan) -> None:
    """Each copy starts as a link to the user's own file or folder, and is then replaced."""
    plan.copies.symlink_to("/")
    paths = {path for output in plan.outputs for path in (output, *output.parents)}
    for path in sorted(paths):  # A folder comes before its entries.
        if not path.is_relative_to(plan.scratch):
            with suppress(OSError):
                _replace_link(path, plan.inside(path))


def _replace_link(path: Path, copy: Path) -> None:
    """Replace the link by a copy of the file, or by a folder with a link for each entry."""
    if path.is_file() and copy.is_symlink() and os.access(path, os.R_OK):
        copy.unlink()
        shutil.copy2(path, copy)
    elif path.is_dir() and (copy.is_symlink() or not copy.exists()):
        copy.unlink(missing_ok=True)
        copy.mkdir()
        for entry in entries_of(path):
            (copy / entry.name).symlink_to(entry.readlink() if entry.is_symlink() else entry)
