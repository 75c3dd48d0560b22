"""The command's side of a sandbox: choosing the protection, starting the processes, and cleaning up."""

import errno
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from anyrank.trainers import RunError, UsageError

from . import namespaces
from .gateway import Gateway
from .outputs import likely_outputs
from .plan import Permissions, Plan, Protection
from .supervisor import connection_socket, supervise

PRELOADED_MODULES: list[str] = []
SECONDS_TO_SET_UP = 120
SECONDS_TO_CLEAN_UP = 10

# With these errors, each protection refuses a write that would have worked without it.
REFUSALS = {
    Protection.OVERLAY: (errno.EOVERFLOW, errno.EROFS, errno.EBUSY),
    Protection.LANDLOCK: (errno.EACCES, errno.EXDEV),
    Protection.NONE: (),
}
REFUSED_WRITE = (
    "The sandbox may have refused this write, which it could not send to its scratch folder. Let the code write to "
    "the working folder, or pass --allow-writes, with which it changes your real files."
)
CANNOT_PROTECT = (
    "The check has not run. It runs your code, which may save over your files, and here the system cannot prevent "
    "that: {causes}. Run it on Linux 6.2 or later, or where user namespaces are allowed. Or pass --allow-writes, to "
    "let the code change your files as it does under `python`."
)


class Sandbox:
    """Processes that are running, and what they were kept from."""

    def __init__(self, plan: Plan, connection: Connection, count: int, held_back: list[str]) -> None:
        self.plan = plan
        self.held_back = held_back  # The uploads.
        self._connection = connection
        self._exit_codes: list[int | None] = [None] * count

    def exit_codes(self) -> list[int | None]:
        """Return the exit code of each process, or None while it runs. A signal gives a negative one."""
        try:
            while None in self._exit_codes and self._connection.poll():
                index, code = self._connection.recv()
                self._exit_codes[index] = code
        except (EOFError, OSError):
            raise UsageError("The check is incomplete, because something has killed its processes.") from None
        return self._exit_codes


def preload(module: str) -> None:
    """Start a server that imports `module` while the command goes on. Every sandbox is forked from it."""
    if sys.platform == "linux":
        PRELOADED_MODULES.append(module)
        multiprocessing.set_forkserver_preload([*PRELOADED_MODULES, supervise.__module__])
        multiprocessing.forkserver.ensure_running()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="anyrank-")).resolve()
    try:
        yield folder
    finally:
        _delete(folder)


@contextmanager
def run_in_sandbox(
    functions: Sequence[Callable[[Plan], object]], scratch: Path, permissions: Permissions, outputs: Set[Path]
) -> Iterator[Sandbox]:
    """Call each function in a new process. Only what they write to `scratch` is left after this context.

    `outputs` are files and folders that they are known to write to. Some kinds can be written only if they are named.
    """
    causes = []
    for protection in _protections_to_try(permissions):
        prepared = likely_outputs(outputs, protection)
        plan = Plan(scratch, protection, permissions.uploads, Path.cwd(), prepared, dict(os.environ))
        with ExitStack() as stack:
            try:
                sandbox = _start(plan, functions, stack)
            except OSError as error:
                causes.append(f"{protection.value} failed ({error.strerror})")
                continue
            yield sandbox
            return
    raise UsageError(CANNOT_PROTECT.format(causes=", and ".join(causes) or "only Linux can"))


def is_refused_write(protection: Protection, error_message: str) -> bool:
    return any(os.strerror(number) in error_message for number in REFUSALS[protection])


def _protections_to_try(permissions: Permissions) -> list[Protection]:
    if permissions.writes:
        return [Protection.NONE]
    return [Protection.OVERLAY, Protection.LANDLOCK] if sys.platform == "linux" else []


def _start(plan: Plan, functions: Sequence[Callable[[Plan], object]], cleanup: ExitStack) -> Sandbox:
    """Raises OSError if the kernel refuses the protection. None of the functions has run then."""
    plan.temporary_folder.mkdir(exist_ok=True)
    gateway = None if plan.allows_uploads else Gateway(plan.scratch)

    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    connection, other_end = context.Pipe()
    # The functions are unpickled later, since that may start threads, with which a process cannot enter a namespace.
    process = context.Process(target=supervise, args=(plan, list(map(pickle.dumps, functions)), other_end))
    process.start()
    other_end.close()
    cleanup.callback(process.kill)
    cleanup.callback(process.join, SECONDS_TO_CLEAN_UP)
    cleanup.callback(connection.close)  # This tells the supervisor to end all processes.

    if plan.protection is Protection.OVERLAY:
        _wait_for_stage(connection)
        namespaces.map_ids(process.pid)
        connection.send(None)
    _wait_for_stage(connection)
    if gateway:
        with connection_socket(connection) as channel:
            _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
        cleanup.enter_context(gateway.serving(socket.socket(fileno=descriptor)))
    return Sandbox(plan, connection, len(functions), gateway.held_back if gateway else [])


def _wait_for_stage(connection: Connection) -> None:
    if not connection.poll(SECONDS_TO_SET_UP):
        raise RunError(f"The sandbox was not ready after {SECONDS_TO_SET_UP} s. A mounted disk may not be answering.")
    try:
        error = connection.recv()
    except EOFError:  # A container may kill a process for a forbidden system call.
        error = OSError(errno.EPERM, "its process was ended")
    if error:
        raise error


def _delete(folder: Path) -> None:
    """An overlay leaves folders that not even their owner may enter. Links are not followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
