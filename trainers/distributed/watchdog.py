"""When anything goes wrong on any rank, the whole job ends within seconds, and the first cause is reported once.

A rank that waits in a collective cannot notice anything, so each rank has a watchdog thread. These threads talk
through the key-value store of the process group's rendezvous.
"""

import json
import math
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn, Self

import psutil
import torch
import torch.distributed as dist

from ..errors import RunError
from ..findings import is_user_frame
from .context import DistributedContext
from .launch import is_alive

POLL_SECONDS = 0.25
USE_LESS_MEMORY = (
    "Raise --accumulate, lower --batch-size or --workers, use --recompute or --precision bf16, or add processes."
)
LOST_CONTACT = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError")
LIBRARY_FILE = re.compile(r"[/\\](torch|accelerate)[/\\]|python[\d.]+[/\\](?!site-packages)")


class Watchdog:
    """A context that turns every failure into an exit status, and into a message that one rank reports.

    With `in_process`, the job runs inside a user's program. The exception that caused the failure is then raised
    instead. If there is only one rank, a stall is also tolerated, since it may be a debugger.
    """

    def __init__(
        self,
        distributed: DistributedContext,
        timeout: float,
        report_failure: Callable[[str], None],
        *,
        in_process: bool,
    ) -> None:
        self.distributed = distributed
        self.report_failure = report_failure
        self.in_process = in_process
        self.timeout = math.inf if in_process and distributed.world_size == 1 else timeout
        self.on_failure: Callable[[str], None] = lambda _message: None  # This runs on every rank before it exits.

        self._idle_seconds: float | None = None
        self._closed = threading.Event()
        self._failing = threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._store = _connect_to_store(timeout) if distributed.world_size > 1 else dist.HashStore()
        self._local_ranks = _find_local_ranks(distributed)

    def heartbeat(self) -> None:
        """Note that the job has made progress. The timeout applies from the first heartbeat on."""
        self._idle_seconds = 0.0

    def disable_timeout(self) -> None:
        self._idle_seconds = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _type: Any, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if error is None:
            try:
                self._close()
                return
            except BaseException as late_error:
                error = late_error
        status, message = self._explain(error)
        if self.in_process and self._claim_first_failure(status, message):
            self.on_failure(message)
            raise error
        self._fail(status, message)

    def _close(self) -> None:
        """No rank may exit while another's watchdog would still take that for a crash.

        Ending on a barrier also lets gloo's threads free the tensors of earlier collectives. If they did so while
        Python was exiting, the process would abort.
        """
        self.distributed.barrier()
        self._closed.set()
        self._thread.join()
        self.distributed.barrier()

    def _explain(self, error: BaseException) -> tuple[int, str]:
        """Return the exit status and the message for an exception on this rank."""
        rank = self.distributed.rank
        has_peers = self.distributed.world_size > 1
        on_rank = f" on rank {rank}" if has_peers else ""
        if isinstance(error, RunError):
            return error.status, str(error)
        if isinstance(error, KeyboardInterrupt):
            return 130, "Interrupted."
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            return 1, f"Out of memory{on_rank}. {USE_LESS_MEMORY}\n{error}"
        if has_peers and isinstance(error, RuntimeError | ConnectionError) and LOST_CONTACT.search(str(error)):
            time.sleep(6 * POLL_SECONDS)  # This is only a consequence, so let the cause be reported first.
            return 1, f"Rank {rank} lost contact with another, which has died or been cut off."
        return 1, f"Training failed{on_rank}.\n{_format_user_traceback(error)}"

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            for rank, process in self._local_ranks.items():
                if not is_alive(process):
                    self._fail(1, f"Rank {rank} died. If the system killed it for want of memory: {USE_LESS_MEMORY}")
            try:
                self._poll_store()
            except dist.DistError:
                self._fail(1, "Lost contact with rank 0's machine or process, which has died or stalled.")

    def _poll_store(self) -> None:
        if self._store.check(["failure"]) and not self._closed.is_set():
            self._fail(1, "")  # The status and the message come from the store.
        if self._store.check(["stalled"]):
            self._store.set(f"location/{self.distributed.rank}", _main_thread_location())
            time.sleep(4 * POLL_SECONDS)  # The other ranks need a moment to store theirs.
            self._fail(1, self._describe_stall())

        # Idle time is counted in polls and not read from a clock, so that a suspended job does not seem stalled.
        idle_seconds = self._idle_seconds
        if idle_seconds is not None:
            self._idle_seconds = idle_seconds + POLL_SECONDS
            if idle_seconds > self.timeout:
                self._store.set("stalled", "yes")

    def _describe_stall(self) -> str:
        lines = [f"No progress for {self.timeout:g} s. If a step may take that long, raise --timeout."]
        for rank in range(self.distributed.world_size):
            key = f"location/{rank}"
            if self._store.check([key]):
                lines.append(f"  rank {rank} is at {self._store.get(key).decode()}")
            else:
                lines.append(f"  rank {rank} does not answer")
        return "\n".join(lines)

    def _claim_first_failure(self, status: int, message: str) -> bool:
        """Offer a failure as the cause of the job's end, and return whether it is the first."""
        try:
            is_first = self._store.add("failures", 1) == 1
            if is_first:
                self._closed.set()  # Otherwise this rank's own watchdog would take the news for another rank's.
                self._store.set("failure", json.dumps([status, message]))
            return is_first
        except dist.DistError:  # The store has gone with rank 0, so rank 1 reports.
            return self.distributed.rank == 1

    def _fail(self, status: int, message: str) -> NoReturn:
        self._failing.acquire()  # This is never released: a second thread that fails waits here for the exit.
        is_first = self._claim_first_failure(status, message)
        with suppress(dist.DistError):
            status, message = json.loads(self._store.get("failure"))
        with suppress(OSError):
            if is_first:
                self.report_failure(message)
            sys.stdout.flush()

        cleanup = threading.Thread(target=self.on_failure, args=[message], daemon=True)
        cleanup.start()
        if self.distributed.world_size > 1:
            time.sleep(4 * POLL_SECONDS)  # The other ranks should read the cause before they see this one exit.
        cleanup.join(timeout=4)
        os._exit(status)  # An orderly exit would wait for collectives that can never finish.


def _connect_to_store(timeout: float) -> dist.Store:
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout + 10))
    return dist.PrefixStore(f"anyrank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _find_local_ranks(distributed: DistributedContext) -> dict[int, psutil.Process]:
    """Return the processes of the ranks that this rank's launcher has started."""
    launcher = (socket.gethostname(), os.getppid())
    processes = {}
    for rank, (their_launcher, pid) in enumerate(distributed.all_gather_object((launcher, os.getpid()))):
        if their_launcher == launcher:
            processes[rank] = psutil.Process(pid)
    return processes


def _format_user_traceback(error: BaseException) -> str:
    """Format a traceback from the first line of the user's code on. The way there through the loop is left out."""
    start = error.__traceback__
    while start and not is_user_frame(start.tb_frame):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__)).rstrip()


def _main_thread_location() -> str:
    """Return the innermost line that the main thread is at, outside of torch, Accelerate and Python itself."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    outside_libraries = [frame for frame in frames if not LIBRARY_FILE.search(frame.filename)]
    frame = (outside_libraries or frames)[-1]
    return f"{frame.filename}:{frame.lineno} in {frame.name}"
