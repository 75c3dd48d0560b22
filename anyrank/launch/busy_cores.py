"""Fitting a job on a CPU to whatever else runs on its cores.

The threads of one operator wait for each other, and some wait by spinning. If one of them has lost its core to another
program, every operator takes as long as a time slice of the scheduler, and two threads are far slower than one.

Only Linux tells how long a thread has waited for a core, so elsewhere nothing is changed.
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

from anyrank.trainers.distributed.ranks import local_rank, local_world_size

THREADS_WINDOW_SECONDS = 2.0  # Another number of threads rounds differently, so a short burst of work should not count.
GLOO_WINDOW_SECONDS = 0.5
MIN_QUEUED_THREADS = 0.3  # The cores count as busy only if, on average, so many threads have been waiting for one.
MIN_FREE_SHARE = 0.6  # A core is worth a thread if this job can have so much of it.
QUIET_SHARE = 0.85

log = logging.getLogger(__name__)


class CpuTimes(NamedTuple):
    """Running totals, in seconds."""

    wall: float
    available: float  # What this process and its workers have used of the cores, and what nobody has used.
    queued: float  # How long this process's threads have been ready to run without having a core.


class Load(NamedTuple):
    """Averages over a window of time."""

    free_cores: float
    is_held_up: bool  # A job that was merely suspended has had no core either, but has not waited for one.


class LoadMeter:
    def __init__(self, window_seconds: float) -> None:
        self.window_seconds = window_seconds
        self._start = read_cpu_times()

    def read(self) -> Load | None:
        """Return the load since the last reading, once a whole window has passed."""
        start = self._start
        if time.monotonic() < start.wall + self.window_seconds:
            return None
        self._start = end = read_cpu_times()
        seconds = end.wall - start.wall
        queued_threads = (end.queued - start.queued) / seconds
        return Load((end.available - start.available) / seconds, is_held_up=queued_threads > MIN_QUEUED_THREADS)


class CoreSharing:
    """Lowers torch's number of threads while the cores are busy, and speeds gloo up while they are not."""

    def __init__(self, threads: int, *, has_fixed_threads: bool, on_cpu: bool) -> None:
        self.most_threads = threads
        self.fewest_threads = threads  # The lowest number so far.
        self._threads = threads
        self._is_gloo_tuned = False
        self._thread_meter = None
        self._gloo_meter = None
        if on_cpu and Path("/proc/self/schedstat").exists():
            if threads > 1 and not has_fixed_threads:
                self._thread_meter = LoadMeter(THREADS_WINDOW_SECONDS)
            if 1 < local_world_size() <= len(os.sched_getaffinity(0)):
                self._gloo_meter = LoadMeter(GLOO_WINDOW_SECONDS)

    def update(self) -> None:
        """Call this once in every step."""
        load = self._thread_meter.read() if self._thread_meter else None
        if load:
            self._set_threads(choose_threads(load, self._threads, self.most_threads))

        load = self._gloo_meter.read() if self._gloo_meter else None
        if load:
            is_quiet = load.free_cores >= QUIET_SHARE * self.most_threads
            if is_quiet != self._is_gloo_tuned and (is_quiet or load.is_held_up):
                self._is_gloo_tuned = is_quiet
                tune_gloo_threads(enabled=is_quiet)

    def _set_threads(self, threads: int) -> None:
        if threads == self._threads:
            return
        torch.set_num_threads(threads)
        self._threads = threads
        self.fewest_threads = min(self.fewest_threads, threads)
        log.info(
            "fewer threads while other programs keep the cores busy; with --threads %d, the rounding would not change",
            self.most_threads,
        )


def choose_threads(load: Load, threads: int, most_threads: int) -> int:
    free_cores = math.floor(load.free_cores + 1 - MIN_FREE_SHARE)
    if free_cores < threads and not load.is_held_up:
        return threads
    return max(1, min(most_threads, free_cores))


def tune_gloo_threads(*, enabled: bool) -> None:
    """This halves the time of an all-reduce while the ranks have the cores to themselves, and doubles it otherwise.

    A thread that wakes up may take a core at once, even from the thread that holds the lock it needs, and gloo then
    spins until its time slice ends. A SCHED_BATCH thread has the same priority, but waits its turn. On this rank's
    share of the cores, that turn comes as soon as the rank waits for the all-reduce.
    """
    cores = sorted(os.sched_getaffinity(0))
    if enabled:
        share = len(cores) // local_world_size()
        cores = cores[local_rank() * share :][:share]
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if b"gloo" in (task / "comm").read_bytes():
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH if enabled else os.SCHED_OTHER, os.sched_param(0))
                os.sched_setaffinity(int(task.name), cores)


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
