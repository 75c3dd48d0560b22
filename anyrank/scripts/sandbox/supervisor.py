"""The first process of a sandbox. It sets up the protection, starts the other processes, and ends them all."""

import multiprocessing.resource_tracker
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from . import linux, namespaces
from .landlock import enter_landlock
from .overlay import enter_overlay
from .plan import Plan, Protection
from .routing import route_through_gateway

SECONDS_BETWEEN_POLLS = 0.02


def supervise(plan: Plan, pickled_functions: list[bytes], command: Connection) -> NoReturn:
    """Run each function in a process of its own, until the command closes its end of the connection, or dies.

    The command is sent None after each stage of the setup, or else an error. Then it is sent the exit codes.
    """
    os.setsid()  # Ctrl-C reaches only the command.
    _set_environment(plan)
    try:
        _protect_files(plan, command)
    except OSError as error:
        command.send(error)
        os._exit(1)
    command.send(None)

    if not plan.allows_uploads:
        # The gateway runs in the command, but has to listen in this process's network.
        with socket.create_server(("127.0.0.1", 0)) as listener, connection_socket(command) as channel:
            socket.send_fds(channel, [b"."], [listener.fileno()])
            route_through_gateway(listener.getsockname()[1], plan.scratch)

    pids = [_start(function, plan, command) for function in pickled_functions]
    try:
        _report_exits(pids, command)
    finally:
        _kill_descendants(pids)
        os._exit(0)


def connection_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _protect_files(plan: Plan, command: Connection) -> None:
    os.chdir(plan.working_folder)
    if plan.protection is Protection.OVERLAY:
        namespaces.unshare(keeps_network=plan.allows_uploads)
        command.send(None)
        command.recv()  # The command has now mapped the user's ids.
        child = os.fork()
        if child:  # Only a child is in the new list of processes. When it exits, the kernel kills all others there.
            command.close()
            os.waitpid(child, 0)
            os._exit(0)
        enter_overlay(plan)
    elif sys.platform == "linux":
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)  # A process whose parent exits becomes a child of this one.
    if plan.protection is Protection.LANDLOCK:
        enter_landlock(plan)


def _set_environment(plan: Plan) -> None:
    os.environ.clear()
    os.environ.update(plan.environment, TMPDIR=str(plan.temporary_folder))
    tempfile.tempdir = None

    # multiprocessing would go on using the command's temporary folder, and its helper that deletes shared memory.
    multiprocessing.current_process()._config.pop("tempdir", None)  # type: ignore[attr-defined]
    multiprocessing.resource_tracker._resource_tracker.__init__()  # type: ignore[misc]


def _start(pickled_function: bytes, plan: Plan, command: Connection) -> int:
    pid = os.fork()
    if pid:
        return pid

    status = 1
    try:
        command.close()
        os.setsid()
        pickle.loads(pickled_function)(plan)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(status)


def _report_exits(pids: list[int], command: Connection) -> None:
    while not command.poll(SECONDS_BETWEEN_POLLS):
        with suppress(ChildProcessError):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in pids:
                command.send((pids.index(pid), os.waitstatus_to_exitcode(status)))


def _kill_descendants(group_leaders: list[int]) -> None:
    """A descendant may have left its process group, and on macOS a member of a group may have lost its parent."""
    descendants = psutil.Process().children(recursive=True)
    for pid in group_leaders:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    psutil.wait_procs(descendants, timeout=5)
