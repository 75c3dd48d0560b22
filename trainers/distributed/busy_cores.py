"""Using fewer CPU threads while other programs keep the cores busy.

The threads of one operator wait for each other, and some wait by spinning. If one of them has lost its core to another
program, every operator takes as long as a time slice of the scheduler. Two threads can then be fifteen times slower
than one. Only Linux tells how long a thread has waited for a core, so elsewhere the number of threads stays.
"""

import logging
import math
import multiprocessing
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

WINDOW_SECONDS = 2.0
MIN_QUEUED_THREADS = 0.3  # Threads are taken away only if, on average, so many have been waiting for a core.
MIN_FREE_SHARE = 0.6  # A core counts as free if this job can have so much of it.

log = logging.getLogger(__name__)


class CpuTimes(NamedTuple):
    """Running totals, in seconds."""

    wall: float
    available: float  # What this process and its workers have used of the cores, and what nobody has used.
    queued: float  # How long this process's threads have been ready to run without having a core.


class ThreadLimit:
    """Sets torch's number of threads to the cores that are free, up to `most`."""

    def __init__(self, most: int, *, is_fixed: bool) -> None:
        self.most = most
        self.fewest = most  # The lowest number so far.
        self._threads = most
        may_change = not is_fixed and most > 1 and Path("/proc/self/schedstat").exists()
        self._previous = read_cpu_times() if may_change else None

    def update(self) -> None:
        """Call this between steps."""
        if self._previous is None or time.monotonic() < self._previous.wall + WINDOW_SECONDS:
            return
        current = read_cpu_times()
        threads = choose_threads(self._previous, current, self._threads, self.most)
        self._previous = current
        if threads == self._threads:
            return
        torch.set_num_threads(threads)
        self._threads = threads
        self.fewest = min(self.fewest, threads)
        log.info(
            "fewer threads while other programs keep the cores busy; --threads %d would keep the rounding fixed",
            self.most,
        )


def choose_threads(before: CpuTimes, after: CpuTimes, threads: int, most: int) -> int:
    seconds = after.wall - before.wall
    free_cores = math.floor((after.available - before.available) / seconds + 1 - MIN_FREE_SHARE)
    is_held_up = (after.queued - before.queued) / seconds > MIN_QUEUED_THREADS
    if free_cores < threads and not is_held_up:
        return threads  # The job itself may have been suspended.
    return max(1, min(most, free_cores))


def read_cpu_times() -> CpuTimes:
    own = os.times()
    available = own.user + own.system + own.children_user + own.children_system
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            available += sum(psutil.Process(worker.pid).cpu_times()[:2])
    allowed = os.sched_getaffinity(0)
    for number, core in enumerate(psutil.cpu_times(percpu=True)):
        if number in allowed:
            available += core.idle + core.iowait + core.steal

    queued_nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # The thread may just have ended.
            queued_nanoseconds += int(file.read_bytes().split()[1])
    return CpuTimes(time.monotonic(), available, queued_nanoseconds / 1e9)
