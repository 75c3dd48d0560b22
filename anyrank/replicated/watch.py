"""A thread on each rank, so that the job never hangs. The others report to rank 0's, which ends the job if it must."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import NamedTuple, NoReturn

import psutil

from anyrank.launch.launchers import is_alive
from anyrank.scripts.status import main_thread_location
from anyrank.trainers.distributed.collective_log import Entry
from anyrank.trainers.locations import SourceLocation
from anyrank.trainers.metrics.memory import RankStats, read_rank_stats

from .files import flush_open_files
from .meetings import describe_entry, describe_parting, meetings
from .ranks import ranks
from .signals import signals
from .start import Follower

SECONDS_BETWEEN_REPORTS = 0.25
MAX_WAIT_SECONDS = 600  # For a rank that is still computing. It may have to compile a graph that the others have.
TAIL_BYTES = 1500
SECONDS_FOR_OWN_SIGNAL = 1  # A scheduler signals all ranks, and rank 0 should then end as it would alone.


class Report(NamedTuple):
    step: int  # The number of meetings so far.
    collectives: list[Entry]
    is_waiting: bool
    location: SourceLocation | None
    stats: RankStats
    failure: str


class Watch:
    def __init__(self) -> None:
        self.followers: list[Follower] = []  # The processes that this one has started.
        self.reports: dict[int, Report] = {}
        self._error_output = os.dup(2)  # The script may redirect its own.
        self._ending = threading.RLock()
        self._waited = (0, 0.0)  # A step, and for how many seconds some rank has waited in it.

    @contextmanager
    def during_the_start(self) -> Iterator[None]:
        """Joining would wait for half an hour for a rank that has failed to start."""

        def look_for_a_death() -> None:
            while not has_joined.wait(SECONDS_BETWEEN_REPORTS):
                for rank, follower in enumerate(self.followers, start=1):
                    if not is_alive(psutil.Process(follower.pid)):
                        self.abort(self._describe_death(rank))

        has_joined = threading.Event()
        threading.Thread(target=look_for_a_death, daemon=True).start()
        yield
        has_joined.set()

    def start(self) -> None:
        target = self._listen if meetings.is_leader else self._keep_reporting
        threading.Thread(target=target, daemon=True).start()

    def say(self, message: str) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(OSError):
            os.write(self._error_output, f"anyrank: {message}\n".encode(errors="backslashreplace"))

    def abort(self, message: str, status: int = 1) -> NoReturn:
        """An exception would not do, since the script may catch it, or save its weights in a `finally`."""
        if not meetings.is_leader:
            with suppress(OSError):
                ranks.watch_connections[0].send((message, status))
            threading.Event().wait()
        self._ending.acquire()
        meetings.has_ended = True
        self.say(message)
        flush_open_files()
        self.dismiss()
        os._exit(status)

    def dismiss(self) -> None:
        """Rank 0 calls this to end the others. One that a launcher has started exits when it reads this."""
        with self._ending:
            meetings.has_ended = True
            for connection in ranks.watch_connections:
                with suppress(OSError):
                    connection.send(None)
            while self.followers:
                follower = self.followers.pop().pid
                with suppress(OSError):
                    os.killpg(follower, signal.SIGKILL)
                with suppress(OSError):
                    os.waitpid(follower, 0)

    def _report(self) -> Report:
        step, entries = meetings.collectives.current
        location = main_thread_location()
        return Report(
            step, list(entries), meetings.is_waiting, location, read_rank_stats(ranks.device), meetings.failure
        )

    def _keep_reporting(self) -> None:
        (connection,) = ranks.watch_connections
        with suppress(OSError):
            while not connection.poll(SECONDS_BETWEEN_REPORTS):
                connection.send(self._report())
        self.exit_with_children()

    def exit_with_children(self) -> NoReturn:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(0)

    def _listen(self) -> None:
        connections = ranks.watch_connections
        while not meetings.has_ended:
            time.sleep(SECONDS_BETWEEN_REPORTS)
            while not meetings.has_ended and (ready := wait(connections, timeout=0)):
                for rank in [connections.index(each) + 1 for each in ready]:  # type: ignore[arg-type]
                    self._receive(rank)
            self.reports[0] = self._report()
            signals.remind()
            if not meetings.has_ended:
                self._look_for_a_hang()

    def _receive(self, rank: int) -> None:
        try:
            message = ranks.watch_connections[rank - 1].recv()
        except (EOFError, OSError):
            time.sleep(SECONDS_FOR_OWN_SIGNAL)
            if not meetings.has_ended:
                self.abort(self._describe_death(rank))
            return
        if not isinstance(message, Report):
            self.abort(*message)
        self.reports[rank] = message

    def _describe_death(self, rank: int) -> str:
        place = self.reports[rank].location if rank in self.reports else None
        text = f"Rank {rank} has died after {place}." if place else f"Rank {rank} has died."
        if not self.followers:
            return text
        pid, errors = self.followers[rank - 1]
        _, status = os.waitpid(pid, os.WNOHANG)
        if os.WIFSIGNALED(status):
            text += f" It was ended by {signal.Signals(os.WTERMSIG(status)).name}."
        output = os.pread(errors, TAIL_BYTES, max(0, os.fstat(errors).st_size - TAIL_BYTES)).decode(errors="replace")
        return f"{text} Its last output:\n{output.rstrip()}" if output.strip() else text

    def _look_for_a_hang(self) -> None:
        own = self.reports[0]
        for rank, other in self.reports.items():
            for entry, others_entry in zip(own.collectives, other.collectives, strict=False):
                if own.step == other.step and entry.description != others_entry.description and self._lasts(1):
                    self.abort(describe_parting(entry, rank, others_entry, own.failure or other.failure))

        waiting = [rank for rank, report in self.reports.items() if report.is_waiting]
        step, seconds = self._waited
        is_stuck = waiting or any(report.collectives for report in self.reports.values())
        is_same_wait = is_stuck and step == own.step and not meetings.is_alone
        self._waited = (own.step, seconds + SECONDS_BETWEEN_REPORTS if is_same_wait else 0)
        if waiting and self._lasts(MAX_WAIT_SECONDS):
            lines = [f"A rank has waited for {MAX_WAIT_SECONDS} s:"]
            for rank, report in sorted(self.reports.items()):
                is_waiting = rank in waiting and report.collectives
                doing = (
                    f"waits in {describe_entry(report.collectives[-1])}" if is_waiting else f"is at {report.location}"
                )
                lines.append(f"  rank {rank} {doing}")
            self.abort("\n".join(lines))

    def _lasts(self, seconds: float) -> bool:
        return self._waited[1] >= seconds


watch = Watch()
