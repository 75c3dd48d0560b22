"""anyrank's own launcher, behind `--processes N`. It starts the ranks on this machine, and needs no torch."""

import codecs
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from anyrank.trainers.batching.workers import STOP_SIGNALS
from anyrank.trainers.metrics.console import can_show_progress_bar

from .launchers import refuse_on_windows
from .signals import QUIT_SIGNAL, StopRequest, handle_stop_signals, outliving_the_terminal, preserve_signal_handlers

GRACE_SECONDS = 10  # How long the other ranks get to exit by themselves once one has failed.
QUIT_SECONDS = 4  # How long they get after a second Ctrl-C, to note in the run's folder how it has ended.

Process = subprocess.Popen[bytes]


def start_processes(python_args: Sequence[str], world_size: int) -> int:
    """Run `python PYTHON_ARGS` once for each rank. Returns the exit status of the first that fails, or 0."""
    refuse_on_windows("Starting processes, as --processes and verify do,")
    shared_env = os.environ | variables_for_ranks(world_size)
    # A notebook shows only what goes through `sys.stdout`, which is not the stream that child processes inherit.
    pipe = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    if pipe and can_show_progress_bar():
        shared_env["ANYRANK_BAR"] = "1"

    processes: list[Process] = []

    stop_request = StopRequest()
    quitting = threading.Event()

    def forward_signal(number: int, _frame: Any) -> None:
        if stop_request.note(number) and QUIT_SIGNAL:
            number = QUIT_SIGNAL
            quitting.set()
        for process in processes:
            process.send_signal(number)

    with preserve_signal_handlers(), outliving_the_terminal():
        handle_stop_signals(forward_signal)
        try:
            for rank in range(world_size):
                env = shared_env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(subprocess.Popen([sys.executable, *python_args], env=env, stdout=pipe, stderr=pipe))
            with _output_relay(processes) as relay_output:
                return _wait_for_exit(processes, relay_output, quitting)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def variables_for_ranks(world_size: int) -> dict[str, str]:
    """Return what all ranks that this process starts need in their environment."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "ANYRANK_LAUNCHER": str(os.getpid()),
        "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
        "PYTHONPATH": os.pathsep.join(sys.path),  # With this, the ranks also find a clone that is not installed.
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _output_relay(processes: Sequence[Process]) -> Iterator[Callable[[], object]]:
    """Yield a function that waits for a moment, and meanwhile passes on whatever the processes write to pipes."""

    def relay_output() -> bool:
        ready = selector.select(timeout=0.05)
        for key, _ in ready:
            stream, decoder = key.data
            chunk = os.read(key.fd, 2**16)
            if not chunk:
                selector.unregister(key.fileobj)
            stream.write(decoder.decode(chunk))
            stream.flush()
        return bool(ready)

    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        for process in processes:
            for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                if pipe:
                    decoder = codecs.getincrementaldecoder("utf-8")("replace")
                    selector.register(stack.enter_context(pipe), selectors.EVENT_READ, (stream, decoder))
        yield relay_output
        while relay_output():
            pass


def _may_exit_by_itself(process: Process) -> bool:
    try:
        return process.poll() is None and psutil.Process(process.pid).status() != psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:  # It has exited just now.
        return False


def _wait_at_most(seconds: float, processes: Sequence[Process], relay_output: Callable[[], object]) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_may_exit_by_itself, processes)) and time.monotonic() < deadline:
        relay_output()


def _wait_after_second_ctrl_c(processes: Sequence[Process], relay_output: Callable[[], object]) -> int:
    _wait_at_most(QUIT_SECONDS, processes, relay_output)
    if processes[0].poll() != 128 + signal.SIGINT:  # Otherwise the ranks have said so.
        print("anyrank: Interrupted.", file=sys.stderr)
    for process in processes:
        process.kill()
    return 128 + signal.SIGINT


def _wait_for_exit(processes: Sequence[Process], relay_output: Callable[[], object], quitting: threading.Event) -> int:
    while True:
        if quitting.is_set():
            return _wait_after_second_ctrl_c(processes, relay_output)
        statuses = [process.poll() for process in processes]
        failures = [(status, rank) for rank, status in enumerate(statuses) if status]
        if failures:
            break
        if None not in statuses:
            return 0
        relay_output()

    status, rank = min(failures)  # A negative status means that a signal killed the rank, which is the likelier cause.
    if status < 0:
        print(f"anyrank: rank {rank} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    _wait_at_most(GRACE_SECONDS, processes, relay_output)

    if status > 0:
        return status
    signal_number = -status
    return 128 + signal_number if signal_number in STOP_SIGNALS else 1
