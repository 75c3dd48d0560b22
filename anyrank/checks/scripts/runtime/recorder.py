"""This process's record, and how it reaches the `check` command."""

import os
import pickle
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from anyrank.checks.devices import real_devices, tensors_in
from anyrank.checks.findings import Findings
from anyrank.checks.sandbox.plan import Plan
from anyrank.checks.scripts.records import Ending, Failure, Record, Settings
from anyrank.trainers.locations import SourceLocation, is_user_frame

SECONDS_BETWEEN_SAVES = 0.5


class Recorder:
    settings: Settings
    plan: Plan
    record: Record

    def __init__(self) -> None:
        self.findings = Findings(on_change=self._save_findings)

    def start(self, settings: Settings, plan: Plan, top_level_index: int | None = None) -> None:
        """Begin a new record. A forked child calls this too, since it inherits its parent's record but no thread."""
        self.findings.clear()
        self.settings = settings
        self.plan = plan
        self.record = Record(top_level_index)
        self.last_operation_time = time.monotonic()
        self.on_end: Callable[[Ending], None] = lambda ending: None
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_saving, daemon=True).start()

    def _save_findings(self) -> None:
        self.record.findings = list(self.findings)
        self.save()

    def end(self, ending: Ending, failure: Failure | None = None) -> None:
        if self.record.ending is None:
            self.on_end(ending)
            self.record.failure = self.record.failure or failure
            self.record.ending = ending
            self.save()

    def stop(self, ending: Ending = Ending.STOPPED) -> NoReturn:
        """End the script here, and wait to be killed. An exception would not do, since the script may catch it."""
        self.end(ending)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        while True:
            time.sleep(60)

    def save(self) -> None:
        file = self.plan.scratch / "records" / f"{os.getpid()}.pickle"
        with self._lock:
            unfinished = file.with_suffix(".tmp")
            unfinished.write_bytes(pickle.dumps(self.record))
            unfinished.replace(file)

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_SAVES)
            if self.record.ending is None:
                self.record.location = _main_thread_location()
                self.record.idle_seconds = time.monotonic() - self.last_operation_time
                with suppress(RuntimeError, OSError):  # The script may change a dict while it is being saved.
                    self.save()


def _main_thread_location() -> SourceLocation | None:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, line in traceback.walk_stack(innermost):
        if is_user_frame(frame) and frame.f_code.co_filename != "<string>":
            return SourceLocation(frame.f_code.co_filename, line)
    return None


def checksum(value: Any) -> int | None:
    """Return a checksum of the tensors in `value`, or None if it has none."""
    result = None
    with real_devices():
        for tensor in tensors_in(value):
            if tensor.layout == torch.strided and tensor.numel():
                flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
                result = zlib.crc32(flat.view(torch.uint8).numpy().data, result or 0)
    return result


recorder = Recorder()
