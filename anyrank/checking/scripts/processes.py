"""Running a script once, in processes that are all gone afterwards."""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from .records import GPU_COUNT, Ending, Failure, Launcher, Record, Settings

RUNTIME = f"{__package__}.runtime.main"
PRELOADED_MODULES = [RUNTIME]
SECONDS_FOR_OTHER_RANKS = 10  # After one rank has stopped or failed, the others get this long to do so too.


@dataclass
class Attempt:
    """One run of the script."""

    settings: Settings
    records: list[Record]
    output: str
    timed_out: bool

    @property
    def ranks(self) -> list[Record]:
        return sorted((record for record in self.records if record.rank is not None), key=lambda each: each.rank or 0)

    def groups_of_ranks(self) -> list[list[Record]]:
        """A script may spawn its ranks several times. Return the records of each time."""
        groups = defaultdict(list)
        for record in self.ranks:
            groups[record.group].append(record)
        return list(groups.values())

    @property
    def steps(self) -> int:
        return max((record.steps for record in self.records), default=0)

    @property
    def failure(self) -> Failure | None:
        """The first failure. Later ones follow from it."""
        failures = [record.failure for record in self.records if record.failure]
        return min(failures, key=lambda failure: failure.time, default=None)

    def ended_with(self, ending: Ending) -> bool:
        return any(record.ending is ending for record in self.records)


def run_once(settings: Settings, deadline: float) -> Attempt:
    for folder in ("records", "tmp", "files"):
        (settings.scratch / folder).mkdir(parents=True)
    count = GPU_COUNT if settings.launcher is Launcher.TORCHRUN else 1
    threads = max(1, (os.cpu_count() or 1) // count)

    processes = []
    try:
        for rank in range(count):
            process = _context().Process(target=_run_main, args=(settings, rank, dict(os.environ), threads))
            process.start()
            processes.append(process)
        is_over = _wait(settings, processes, deadline)
        exit_codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            _kill_with_descendants(process)

    records = list(_read_records(settings).values())
    for code in exit_codes:
        if code is not None and code != 0:
            reason = signal.Signals(-code).name if code < 0 else f"status {code}"
            location = records[0].location if records else None
            records.append(Record(ending=Ending.FAILED, failure=Failure("an exit", reason, location, time=time.time())))
    outputs = sorted((settings.scratch / "records").glob("output-*.txt"))
    output = outputs[0].read_text(errors="replace") if outputs else ""
    return Attempt(settings, records, output, timed_out=not is_over)


def _context() -> Any:
    """On Linux, a server imports torch once for all the runs of a check. Forking is not safe on macOS."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    return context


def _run_main(*args: Any) -> None:
    importlib.import_module(RUNTIME).main(*args)


def _wait(settings: Settings, processes: list[BaseProcess], deadline: float) -> bool:
    """Wait until the script has ended or been stopped. Return False if the time ran out first."""
    stopped_at = None
    while time.monotonic() < deadline:
        time.sleep(0.03)
        records = _read_records(settings)
        running = [each for each in processes if each.is_alive() and not records.get(each.pid, Record()).ending]
        endings = {record.ending for record in records.values()}
        if not running or endings & {Ending.NEEDS_PYTHON, Ending.NEEDS_TORCHRUN}:
            return True

        # The script may well go on after a helper process of its own has failed.
        vital = [record for record in records.values() if record.is_top_level or record.rank is not None]
        has_failed = any(record.ending is Ending.FAILED for record in vital)
        has_died = any(process.exitcode for process in processes)
        if has_failed or has_died or Ending.STOPPED in endings:
            stopped_at = stopped_at or time.monotonic()
            are_ranks_running = any(each.rank is not None and each.ending is None for each in records.values())
            if not are_ranks_running or time.monotonic() > stopped_at + SECONDS_FOR_OTHER_RANKS:
                return True
    return False


def _read_records(settings: Settings) -> dict[int | None, Record]:
    """Return the latest record of each process, by its id."""
    files = sorted((settings.scratch / "records").glob("*.pickle"))
    return {int(file.stem): pickle.loads(file.read_bytes()) for file in files}


def _kill_with_descendants(process: BaseProcess) -> None:
    """A descendant may have left the process group, and a member of the group may have lost its parent."""
    assert process.pid is not None
    descendants = []
    if process.is_alive():
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.kill()
    process.join()
