"""Running a script once, in processes that are all gone afterwards."""

import importlib
import os
import pickle
import signal
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..sandbox.plan import Protection
from ..sandbox.sandbox import Sandbox, is_refused_write, run_in_sandbox
from . import RUNTIME
from .records import GPU_COUNT, Ending, Failure, Launcher, Record, Settings

SECONDS_FOR_OTHER_RANKS = 10  # After one rank has stopped or failed, the others get this long to do so too.


@dataclass
class Attempt:
    """One run of the script."""

    settings: Settings
    records: list[Record]
    output: str
    timed_out: bool
    protection: Protection
    held_back: list[str]  # The uploads.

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

    @property
    def has_refused_write(self) -> bool:
        """Whether it may be the sandbox that has made the script fail."""
        return self.failure is not None and is_refused_write(self.protection, self.failure.message)

    def ended_with(self, ending: Ending) -> bool:
        return any(record.ending is ending for record in self.records)


def run_once(settings: Settings, scratch: Path, deadline: float) -> Attempt:
    folder = scratch / "records"
    folder.mkdir(parents=True)
    count = GPU_COUNT if settings.launcher is Launcher.TORCHRUN else 1
    threads = max(1, (os.cpu_count() or 1) // count)

    functions = [partial(_run_main, settings, index, threads) for index in range(count)]
    with run_in_sandbox(functions, scratch, settings.permissions, settings.outputs) as sandbox:
        is_over = _wait(sandbox, folder, deadline)
        exit_codes = sandbox.exit_codes()

    records = _read_records(folder)
    for code in filter(None, exit_codes):
        reason = signal.Signals(-code).name if code < 0 else f"status {code}"
        location = records[0].location if records else None
        records.append(Record(ending=Ending.FAILED, failure=Failure("an exit", reason, location, time=time.time())))
    outputs = sorted(folder.glob("output-*.txt"))
    output = outputs[0].read_text(errors="replace") if outputs else ""
    return Attempt(settings, records, output, not is_over, sandbox.plan.protection, sandbox.held_back)


def _run_main(*args: Any) -> None:
    importlib.import_module(RUNTIME).main(*args)


def _wait(sandbox: Sandbox, folder: Path, deadline: float) -> bool:
    """Wait until the script has ended or been stopped. Return False if the time ran out first."""
    stopped_at = None
    while time.monotonic() < deadline:
        time.sleep(0.03)
        records = _read_records(folder)
        exit_codes = sandbox.exit_codes()
        alive = {index for index, code in enumerate(exit_codes) if code is None}
        running = alive - {record.top_level_index for record in records if record.ending}
        endings = {record.ending for record in records}
        if not running or endings & {Ending.NEEDS_PYTHON, Ending.NEEDS_TORCHRUN}:
            return True

        # The script may well go on after a helper process of its own has failed.
        vital = [record for record in records if record.is_top_level or record.rank is not None]
        has_failed = any(record.ending is Ending.FAILED for record in vital)
        if has_failed or any(exit_codes) or Ending.STOPPED in endings:
            stopped_at = stopped_at or time.monotonic()
            are_ranks_running = any(each.rank is not None and each.ending is None for each in records)
            if not are_ranks_running or time.monotonic() > stopped_at + SECONDS_FOR_OTHER_RANKS:
                return True
    return False


def _read_records(folder: Path) -> list[Record]:
    """Return the latest record of each process, in the order of their ids."""
    files = sorted(folder.glob("*.pickle"), key=lambda file: int(file.stem))
    return [pickle.loads(file.read_bytes()) for file in files]
