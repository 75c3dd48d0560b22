"""--profile: a few steps through torch's profiler, a trace for each rank, and one line on where the time goes."""

import gzip
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ..batching.batch import Batch
from ..distributed.context import DistributedContext
from ..hooks import Hook, Outcome
from ..progress import Scores
from ..trainer import Trainer
from .logger import WARMUP_STEPS, MetricsLogger

PROFILED_STEPS = 5
FOLDER = "profile"
STEP_LABEL = "anyrank: training step"

Interval = tuple[float, float]


class TimeSplit(NamedTuple):
    """One rank's seconds over the profiled steps."""

    data: float
    compute: float
    waiting: float  # For other ranks: the time in collectives during which nothing was computed.


class StepProfiler(Hook):
    def __init__(self, distributed: DistributedContext, logger: MetricsLogger) -> None:
        self.distributed = distributed
        self.logger = logger
        self._is_waiting_to_start = True
        self._step_label = ExitStack()
        self._profile: profile | None = None
        self._steps_seen = 0
        self._steps_profiled = 0
        self._data_seconds = 0.0

    @property
    def is_running(self) -> bool:
        return self._profile is not None

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        """The first steps of a job are slow, and are left out unless the job has no others."""
        self._steps_seen += 1
        if self._is_waiting_to_start and (self._steps_seen > WARMUP_STEPS or trainer.is_last_step()):
            self._start()
        if self.is_running:
            self._step_label.enter_context(record_function(STEP_LABEL))

    def after_step(self, trainer: Trainer, totals: Scores, samples: int) -> None:
        if not self.is_running:
            return
        self._step_label.close()
        self._data_seconds += trainer.train_loader.wait_seconds
        self._steps_profiled += 1
        if self._steps_profiled == PROFILED_STEPS:
            self._finish()

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        self._finish()

    def _finish(self) -> None:
        """Write the traces, and show the line."""
        recording = self._profile
        if recording is None:
            return
        self.close()
        split = split_time(recording.events(), self._data_seconds)
        gathered = self.distributed.all_gather_object((split, _compressed_trace(recording)))
        folder = self.logger.folder
        if folder:
            for rank, (_, trace) in enumerate(gathered):
                folder.write(f"{FOLDER}/rank{rank}.json.gz", trace)
            text = describe([rank_split for rank_split, _ in gathered], self._steps_profiled)
            self.logger.console.print_labelled({"profile": f"{text}; traces in {folder.path / FOLDER}"})

    def close(self) -> None:
        self._step_label.close()
        if self._profile:
            self._profile.stop()
            self._profile = None

    def _start(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler prints each of its stages.
        activities = [ProfilerActivity.CPU]
        if self.distributed.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._is_waiting_to_start = False
        self._profile = profile(activities=activities, record_shapes=True, acc_events=True)
        self._profile.start()
        self.distributed.barrier()  # The profiler takes a while to start, which must not count as waiting.


def split_time(events: Iterable[Any], data_seconds: float) -> TimeSplit:
    """On a GPU, its kernels count as computing and communicating. On a CPU, torch's operators do."""
    steps: list[Interval] = []
    collectives: list[Interval] = []
    operators: list[Interval] = []
    kernels: list[Interval] = []
    for event in events:
        interval = (event.time_range.start / 1e6, event.time_range.end / 1e6)
        if event.device_type == DeviceType.CUDA:
            if event.name.startswith(("ncclDevKernel", "ncclKernel")):
                collectives.append(interval)
            elif not event.is_user_annotation:
                kernels.append(interval)
        elif event.name == STEP_LABEL:
            steps.append(interval)
        elif event.name.startswith("gloo:"):
            collectives.append(interval)
        elif event.name.startswith("aten::"):
            operators.append(interval)

    computing = _within(kernels or operators, steps)
    waiting = _covered_time(computing + _within(collectives, steps)) - _covered_time(computing)
    return TimeSplit(data=data_seconds, compute=_covered_time(steps) - waiting, waiting=waiting)


def describe(splits: Sequence[TimeSplit], steps: int) -> str:
    """The shares are means over the ranks."""
    data, compute, waiting = map(sum, zip(*splits, strict=True))
    total = data + compute + waiting
    text = f"{steps} step(s) of {1000 * total / len(splits) / steps:.1f} ms: "
    text += f"{data / total:.0%} data, {compute / total:.0%} compute, {waiting / total:.0%} waiting for other ranks"
    waits = [split.waiting for split in splits]
    if max(waits) - min(waits) > 0.1 * total / len(splits):
        text += f" (mostly for rank {waits.index(min(waits))})"
    return text


def _within(intervals: Sequence[Interval], bounds: Sequence[Interval]) -> list[Interval]:
    parts = []
    for first, last in bounds:
        parts += [(max(start, first), min(end, last)) for start, end in intervals if start < last and end > first]
    return parts


def _covered_time(intervals: Iterable[Interval]) -> float:
    """Time during which several intervals overlap counts once."""
    total = 0.0
    covered_until = float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def _compressed_trace(recording: profile) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        recording.export_chrome_trace(str(file))
        return gzip.compress(file.read_bytes(), compresslevel=1)
