"""When anything goes wrong on any rank, the whole job ends within seconds, and each machine is told the cause once.

A rank that waits in a collective cannot notice anything, so each rank has a watchdog thread. These threads talk
through the store of the process group's rendezvous. Each also counts time by itself, so that it can end its rank
when the store no longer answers.
"""

import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn, Self

import psutil
import torch.distributed as dist

from anyrank.trainers.distributed.collective_log import Entry, describe_mismatch
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.distributed.ranks import local_rank
from anyrank.trainers.errors import write_line
from anyrank.trainers.memory.advice import MemoryUse
from anyrank.trainers.options import Options

from .failures import explain_exception, is_lost_contact, main_thread_location, running_sample_call
from .launchers import is_alive
from .signals import (
    FINAL_SIGNALS,
    QUIT_SIGNAL,
    StopRequest,
    launcher_counts_presses,
    outliving_the_terminal,
    saves_on_ctrl_c,
    watch_signals,
)
from .store import REPLY_SECONDS, Store, StoreUnreachable

POLL_SECONDS = 0.25
COMPARE_COLLECTIVES_SECONDS = 1  # A rank that has made no progress for so long compares its collectives with another's.
MIN_SILENCE_SECONDS = 5  # However short --timeout is, a busy machine may leave a watchdog silent for so long.
SIGTERM_GRACE_SECONDS = 10  # After SIGTERM or SIGHUP, a rank waits at least so long for its step to end.
STOPPING = "Stopping after this step, to save the run. Press Ctrl-C again to quit without saving."


class Watchdog:
    """A context that turns every failure into an exit status and a message.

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
        self.rank = distributed.rank
        self.next_rank = (distributed.rank + 1) % distributed.world_size  # Each watchdog looks after one other rank.
        self.report_failure = report_failure
        self.in_process = in_process
        self.timeout = math.inf if in_process and distributed.world_size == 1 else timeout
        self.on_failure: Callable[[str], None] = lambda _message: None  # This runs on every rank before it exits.
        self.is_saving = False  # Meanwhile, SIGTERM does not cut the job short.

        # These durations are counted in polls and not read from a clock, so that a suspended job does not seem stalled.
        self._idle_seconds: float | None = None  # Since the latest heartbeat of the main thread.
        self._longest_idle_seconds = 0.0
        self._silent_seconds = 0.0  # Since the latest sign of life from the next rank's watchdog.
        self._seconds_since_sigterm: float | None = None
        self._next_ranks_pulse = 0
        self._final_signal = signal.SIGTERM
        self._presses = StopRequest()

        self._has_begun = False
        self._seconds_in_sample_call = 0.0
        self._memory = MemoryUse(distributed.world_size, has_gpu=distributed.device.type != "cpu")

        self._closed = threading.Event()
        self._failing = threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._cleanup = ExitStack()
        self._store = Store(distributed.world_size)
        distributed.gate.store = self._store
        self._local_ranks = _find_local_ranks(distributed)

    def expect_batches(self, options: Options, *, is_training: bool) -> None:
        """Note the options with which the job's batches run, for the advice when memory runs out."""
        self._memory = replace(self._memory, options=options, is_training=is_training)

    def heartbeat(self) -> None:
        """Note that the job has made progress.

        Before the first heartbeat, the timeout applies only to each call that loads or runs a few samples. Building a
        recipe, with its downloads, may take any time.
        """
        self._has_begun = True
        self._longest_idle_seconds = max(self._longest_idle_seconds, self._idle_seconds or 0.0)
        self._idle_seconds = 0.0

    def disable_timeout(self) -> None:
        self._idle_seconds = None

    def __enter__(self) -> Self:
        self._received_signals = self._cleanup.enter_context(watch_signals())
        self._cleanup.enter_context(outliving_the_terminal())
        self._cleanup.callback(self._store.close)
        self._thread.start()
        return self

    def __exit__(self, _type: Any, error: BaseException | None, _traceback: TracebackType | None) -> None:
        with self._cleanup:
            if error is None:
                try:
                    self._close()
                    return
                except BaseException as late_error:
                    error = late_error
            has_peers = self.distributed.world_size > 1
            if has_peers and is_lost_contact(error):
                time.sleep(6 * POLL_SECONDS)  # This is only a consequence, so let the cause be reported first.
            status, message = explain_exception(error, self.rank if has_peers else None, self._memory)
            if self.in_process and self._claim_first_failure(status, message):
                self._thread.join()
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

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            for number in set(self._received_signals()):
                self._note_signal(number)
            for rank, process in self._local_ranks.items():
                if not is_alive(process):
                    advice = self._memory.advice(is_on_gpu=False)
                    self._fail(1, f"Rank {rank} died. If the system killed it for want of memory: {advice}")
            self._count(POLL_SECONDS)
            silent_rank = self.next_rank
            try:
                self._poll_store()
            except StoreUnreachable:
                self._count(REPLY_SECONDS)
                silent_rank = 0
            except dist.DistError:
                self._fail(1, "Lost contact with rank 0's machine or process, which has died or stalled.")

            if self._silent_seconds > max(self.timeout, MIN_SILENCE_SECONDS) + 1:
                self._fail(
                    1,
                    f"No progress for {self.timeout:g} s (--timeout): rank {silent_rank} does not answer. "
                    "Its process is stopped, or its machine is cut off.",
                )
            if self._has_waited_too_long_after_sigterm():
                self._fail(
                    128 + self._final_signal,
                    f"Rank {self.rank} received {self._final_signal.name}, but is stuck at {main_thread_location()}, "
                    "so nothing more was saved. The run can resume from its last checkpoint.",
                )

    def _count(self, seconds: float) -> None:
        self._silent_seconds += seconds
        idle_seconds = self._idle_seconds
        if idle_seconds is not None:
            self._idle_seconds = idle_seconds + seconds
        if self._seconds_since_sigterm is not None:
            self._seconds_since_sigterm += seconds

        sample_call = None if self._has_begun else running_sample_call()
        is_same_call = sample_call is not None and not sample_call.f_trace_lines
        self._seconds_in_sample_call = self._seconds_in_sample_call + seconds if is_same_call else 0.0
        if sample_call:  # This marks the frame. Keeping it until the next poll would keep all its tensors too.
            sample_call.f_trace_lines = False

    def _note_signal(self, number: int) -> None:
        """The main thread runs no handler while it is stuck in a collective or in native code. This thread does."""
        if number in FINAL_SIGNALS and self._seconds_since_sigterm is None:
            self._seconds_since_sigterm = 0.0
            self._final_signal = signal.Signals(number)

        if number == signal.SIGINT and self._presses.signal is None and saves_on_ctrl_c() and local_rank() == 0:
            write_line(STOPPING, sys.stderr)
        is_second_press = number == signal.SIGINT and self._presses.note(number)
        must_quit = number == QUIT_SIGNAL if launcher_counts_presses() else is_second_press
        if must_quit and not self.in_process:
            self._fail(128 + signal.SIGINT, "Interrupted.")

    def _has_waited_too_long_after_sigterm(self) -> bool:
        if self._seconds_since_sigterm is None:
            return False
        if self._silent_seconds > MIN_SILENCE_SECONDS:  # The step cannot end, since another rank is gone.
            return self._seconds_since_sigterm > 1
        waited = min(self._seconds_since_sigterm, self._idle_seconds or 0.0)
        return not self.is_saving and waited > max(SIGTERM_GRACE_SECONDS, 2 * self._longest_idle_seconds)

    def _poll_store(self) -> None:
        self._store.add(f"pulse/{self.rank}", 1)
        pulse = self._store.add(f"pulse/{self.next_rank}", 0)
        if pulse != self._next_ranks_pulse:
            self._next_ranks_pulse = pulse
            self._silent_seconds = 0.0

        if self._store.get("failure") and not self._closed.is_set():
            self._fail(1, "")  # The status and the message come from the store.
        self.distributed.gate.poll()
        idle_seconds = self._idle_seconds or 0.0
        if idle_seconds >= COMPARE_COLLECTIVES_SECONDS and self.distributed.world_size > 1:
            self._compare_collectives()
        if max(idle_seconds, self._seconds_in_sample_call) > self.timeout:
            self._store.set("stalled", "yes")
        if self._store.get("stalled"):
            self._store.set(f"location/{self.rank}", main_thread_location())
            time.sleep(4 * POLL_SECONDS)  # The other ranks need a moment to store theirs.
            self._fail(1, self._describe_stall())

    def _compare_collectives(self) -> None:
        step, log = self.distributed.collectives.current
        self._store.set(f"collectives/{self.rank}", json.dumps([step, list(log)]))
        other_step, other_log = json.loads(self._store.get(f"collectives/{self.next_rank}") or "[null, []]")
        if other_step == step:
            mismatch = describe_mismatch(self.rank, log, self.next_rank, [Entry(*entry) for entry in other_log])
            if mismatch:
                self._fail(1, mismatch)

    def _describe_stall(self) -> str:
        lines = [f"No progress for {self.timeout:g} s. If a step may take that long, raise --timeout."]
        for rank in range(self.distributed.world_size):
            location = self._store.get(f"location/{rank}")
            lines.append(f"  rank {rank} is at {location}" if location else f"  rank {rank} does not answer")
        return "\n".join(lines)

    def _claim_first_failure(self, status: int, message: str) -> bool:
        """Offer a failure as the cause of the job's end, and return whether it is the first."""
        try:
            is_first = self._store.add("failures", 1) == 1
            if is_first:
                self._closed.set()  # Otherwise this rank's own watchdog would take the news for another rank's.
                self._store.set("failure", json.dumps([status, message, self.rank]))
            return is_first
        except (StoreUnreachable, dist.DistError):
            return False

    def _fail(self, status: int, message: str) -> NoReturn:
        self._failing.acquire()  # This is never released: a second thread that fails waits here for the exit.
        self._claim_first_failure(status, message)
        try:
            status, message, first_rank = self._read_first_failure()
        except (StoreUnreachable, dist.DistError):  # The store has gone with rank 0.
            first_rank = None
        with suppress(OSError):
            if self._reports_for_its_machine(first_rank):
                self.report_failure(message)
            sys.stdout.flush()

        cleanup = threading.Thread(target=self.on_failure, args=[message], daemon=True)
        cleanup.start()
        if self.distributed.world_size > 1:
            time.sleep(4 * POLL_SECONDS)  # The other ranks should read the cause before they see this one exit.
        cleanup.join(timeout=4)
        os._exit(status)  # An orderly exit would wait for collectives that can never finish.

    def _read_first_failure(self) -> tuple[int, str, int]:
        for _ in range(20):  # The first rank to fail may be just about to store its message.
            failure = self._store.get("failure")
            if failure:
                return json.loads(failure)
            time.sleep(0.05)
        raise StoreUnreachable

    def _reports_for_its_machine(self, first_rank: int | None) -> bool:
        """The rank that failed first prints the message. On other machines, the lowest rank that can does."""
        if first_rank in self._local_ranks:
            return self.rank == first_rank
        has_lost_rank_0 = first_rank is None
        able = [rank for rank in self._local_ranks if rank != 0 or not has_lost_rank_0]
        return self.rank == min(able, default=0)


def _find_local_ranks(distributed: DistributedContext) -> dict[int, psutil.Process]:
    """Return the processes of the ranks that this rank's launcher has started."""
    launcher = (socket.gethostname(), os.getppid())
    processes = {}
    for rank, (their_launcher, pid) in enumerate(distributed.all_gather_object((launcher, os.getpid()))):
        if their_launcher == launcher:
            processes[rank] = psutil.Process(pid)
    return processes
