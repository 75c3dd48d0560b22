"""Logging a run. Every rank measures, and the main rank shows and records what they found."""

import logging
import math
import operator
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..batching.sampler import make_splitter
from ..batching.stream import length_of
from ..checkpoint.progress import Progress, Scores
from ..checkpoint.run_folder import REPORT, RunFolder, read_metrics
from ..distributed.context import DistributedContext
from ..distributed.launch import local_world_size
from ..errors import RunError, warn
from ..options import Options
from ..privacy import hide_secrets
from ..recipe import Pictures, Recipe, all_phases
from .console import Console, format_scores
from .memory import ResourceWarnings, read_rank_stats, stats_columns
from .pictures import image_grids
from .report import render_pictures, render_report
from .trackers import Trackers

WARMUP_STEPS = 3  # The first steps of a job are slow, and do not count in its speed.
PUBLIC_IN_SUMMARY = ("status", "val", "test", "chosen_by", "weights_sha256")


class StepTotals(NamedTuple):
    """Totals over some training steps, without the time for validating and saving between them."""

    steps: int = 0
    samples: int = 0
    samples_with_loss: int = 0  # A local rule need not have a loss.
    loss: float = 0.0
    compute_seconds: float = 0.0
    data_seconds: float = 0.0  # Spent waiting for the loader.

    def plus(self, other: "StepTotals") -> "StepTotals":
        return StepTotals._make(map(operator.add, self, other))

    def since(self, earlier: "StepTotals") -> "StepTotals":
        return StepTotals._make(map(operator.sub, self, earlier))

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.data_seconds

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.steps else 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss / self.samples_with_loss if self.samples_with_loss else math.nan


class MetricsLogger:
    """All ranks must call `log_row` and `finish` together. Only the main rank has a `folder`, and writes."""

    def __init__(
        self,
        options: Options,
        distributed: DistributedContext,
        folder: RunFolder | None,
        progress: Progress,
        environment: Mapping[str, str],
    ) -> None:
        self.options = options
        self.distributed = distributed
        self.folder = folder
        self.progress = progress
        self.environment = environment
        self.console = Console()
        self.resource_warnings = ResourceWarnings()
        self.trackers = Trackers(options, partial(self.warn, kind="tracker"))

        # The totals of this job so far, and what they were at three earlier moments.
        self._totals = StepTotals()
        self._after_warmup = StepTotals()
        self._at_epoch_start = StepTotals()
        self._at_last_row = StepTotals()

        self._latest_means: Scores = {}
        self._started_at = time.monotonic()
        self._peak_memory = [0.0] * distributed.world_size
        self._warnings: dict[str, str] = {}  # The kind of each, by its text.
        self._is_running = False
        self.guard_seconds = 0.0
        device = distributed.device
        self._device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

    def start(self, recipe: Recipe, steps_per_epoch: int | None, workers: int) -> None:
        self.recipe = recipe
        if not self.folder:
            return
        options = self.options
        progress = self.progress
        self.folder.truncate_metrics(progress.rows, progress.step)
        self.folder.write_config(options)
        self.folder.write_summary(self._summary("running"))

        splits = {"train": recipe.train, "val": recipe.val, "test": recipe.test}
        parameter_count = sum(parameter.numel() for parameter in recipe.model.parameters())
        epochs = {phase.name: phase.epochs or options.epochs for phase in all_phases(recipe)}
        epochs_text = ", ".join(f"{count} {name}" if recipe.phases else str(count) for name, count in epochs.items())
        ranks_text = f"{self.distributed.world_size} x {self._device_name}, {self.distributed.threads} thread(s) each"
        steps_text = f"{steps_per_epoch} steps each" if steps_per_epoch else "each to the end of the stream"
        resumed_text = f", resumed at step {progress.step}" if progress.step else ""
        self.console.print_labelled(
            {
                "model": f"{options.title}, {parameter_count:,} parameters",
                "data": recipe.description,
                "samples": ", ".join(f"{_size_text(dataset)} {name}" for name, dataset in splits.items() if dataset),
                "epochs": f"{epochs_text}; {steps_text}, in batches of {options.batch_size}",
                "ranks": f"{ranks_text}, {options.precision}",
                "per rank": f"{self._samples_text()}, {workers} loader worker(s)",
                "shards": self._shards_text(),
                "folder": f"{self.folder.path}{resumed_text}",
                **self.trackers.start(self.folder.path, progress.run_id),
            }
        )

        self._is_running = True
        self.trackers.log_warnings(self._kinds_of_warnings())
        last_steps = [options.max_steps] if options.max_steps else []
        if steps_per_epoch:
            steps_left = (sum(epochs.values()) - progress.epoch) * steps_per_epoch - progress.batch
            last_steps.append(progress.step + steps_left)
        self.console.start(progress.step, min(last_steps, default=None))

    @contextmanager
    def showing_log_records(self) -> Iterator[None]:
        """Show what the package logs through `logging`, such as which kernel a model has chosen."""
        package_logger = logging.getLogger("anyrank")
        level = package_logger.level
        handler = _LogHandler(self)
        package_logger.setLevel(logging.INFO)
        package_logger.addHandler(handler)
        try:
            yield
        finally:
            package_logger.removeHandler(handler)
            package_logger.setLevel(level)

    def count_step(self, title: str, step: StepTotals) -> None:
        self._totals = self._totals.plus(step)
        if self._totals.steps == WARMUP_STEPS:
            self._after_warmup = self._totals
        if self.folder and self.console.is_refresh_due():
            self._show_step(title)

    def log_row(self, phase: str, rates: Scores, val: Scores, weights_sha256: str | None) -> None:
        """Write a row of metrics for the steps since the last row."""
        totals = self._totals.since(self._at_last_row)
        self._at_last_row = self._totals
        stats = self.distributed.all_gather_object(read_rank_stats(self.distributed.device, totals.data_seconds))
        self._update_peak_memory([rank_stats.peak_mib for rank_stats in stats])
        if not self.folder:
            return

        row = {"step": self.progress.step, "epoch": self.progress.epoch + 1, "phase": phase, **rates}
        self._latest_means = self.progress.training_means()
        row |= {f"train/{name}": value for name, value in self._latest_means.items()}
        row |= {f"val/{name}": value for name, value in val.items()}
        row |= {"samples_per_s": totals.samples_per_second or None}
        row |= stats_columns(stats, totals.seconds)
        if weights_sha256:
            row["weights_sha256"] = weights_sha256
        self.folder.append_metrics(row)
        self.trackers.log(row)

        for warning in self.resource_warnings.check(stats, totals.seconds):
            self.warn(warning, "resources")
        diagnosis = self.recipe.diagnose(row) if self.recipe.diagnose else None
        if diagnosis:
            self.warn(diagnosis, "diagnosis")

    def show_epoch(self, title: str, val: Scores, is_best: bool) -> None:
        if self.folder:
            self._show_step(title)
            losses = {"loss": self._totals.since(self._at_epoch_start).mean_loss}
            if math.isnan(losses["loss"]):  # Several updates have a loss each, and a local rule need not have any.
                losses = {name: value for name, value in self._latest_means.items() if name.endswith("_loss")}
            self.console.show_epoch(title, losses, val, is_best)
        self._at_epoch_start = self._totals

    def finish(self, status: str, val: Scores, pictures: Pictures, weights_sha256: str | None) -> None:
        """Write the summary and the report, print the results, and close the trackers."""
        peak_mib = read_rank_stats(self.distributed.device).peak_mib
        self._update_peak_memory(self.distributed.all_gather_object(peak_mib))
        if not self.folder:
            return
        self._is_running = False
        self.console.close()
        summary = self._summary(status) | {"val": val}
        if weights_sha256:
            summary["weights_sha256"] = weights_sha256
        self.folder.write_summary(summary)
        report = render_report(
            title=self.folder.path.resolve().name,
            summary=summary,
            rows=read_metrics(self.folder.path),
            pictures=render_pictures(pictures),
            options=self.options.stored(),
        )
        self.folder.write(REPORT, report)
        self._print_results(summary, self.folder)

        self.trackers.log_images(image_grids(pictures), self.progress.step)
        self.trackers.finish(self._for_trackers(summary), timeout=3 if status == "stopped" else 120)

    def record_failure(self, message: str) -> None:
        """Record a failure, as far as that is still possible. This is not a collective."""
        if self.folder:
            self._is_running = False
            self.console.close()
            summary = self._summary("failed") | {"error": hide_secrets(message, self.options.secret_texts())}
            with suppress(RunError):
                self.folder.write_summary(summary)
            self.trackers.finish(self._for_trackers(summary), timeout=3)

    def warn(self, warning: object, kind: str = "other") -> None:
        """Show a warning once, and keep it for the summary. It may name files, so a tracker gets only its `kind`."""
        text = hide_secrets(str(warning), self.options.secret_texts())
        if not self.folder or text in self._warnings:
            return
        self._warnings[text] = kind
        warn(text)
        if self._is_running:  # The job may yet be killed, so this does not wait for its end.
            self.trackers.log_warnings(self._kinds_of_warnings())
            with suppress(RunError):
                self.folder.write_summary(self._summary("running"))

    def _kinds_of_warnings(self) -> list[str]:
        earlier = ["changed"] if self.progress.changes else []
        earlier += [key.partition(" at ")[0] if " at " in key else "replicas" for key in self.progress.findings]
        return sorted({*earlier, *self._warnings.values()})

    def _for_trackers(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        public = {name: summary[name] for name in PUBLIC_IN_SUMMARY if name in summary}
        return public | {"warnings": self._kinds_of_warnings()}

    def _samples_text(self) -> str:
        """Say how many samples a rank runs at once."""
        options = self.options
        world_size = self.distributed.world_size
        splitter = make_splitter(options.batch_size, options.accumulate, options.shards, world_size)
        rows = np.arange(options.batch_size)
        specs = list(splitter.split(rows, rows))
        sizes = [len(spec.indices) for spec in specs if not spec.is_padding]
        text = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(max(sizes))
        idle = sum(all(spec.is_padding for spec in specs[rank::world_size]) for rank in range(world_size))
        idle_text = f" ({idle} of {world_size} ranks get none and are idle: raise --batch-size)" if idle else ""
        return f"{text} sample(s) at a time{idle_text}"

    def _shards_text(self) -> str:
        shards = self.options.shards
        if not shards:
            return ""
        distributed = self.distributed
        processes = min(shards, distributed.cores * distributed.world_size)
        if distributed.device.type == "cpu" and processes > distributed.world_size:
            return f"{shards} in each batch; --processes {processes} would use more cores, and give the same bits"
        return f"{shards} in each batch"

    def _show_step(self, title: str) -> None:
        epoch = self._totals.since(self._at_epoch_start)
        if epoch.steps:
            self.console.show_step(self.progress.step, title, epoch.mean_loss, epoch.samples_per_second)

    def _update_peak_memory(self, peaks: list[float]) -> None:
        self._peak_memory = [max(old, new) for old, new in zip(self._peak_memory, peaks, strict=True)]

    def _summary(self, status: str) -> dict[str, Any]:
        speed = self._totals.since(self._after_warmup).samples_per_second or self._totals.samples_per_second
        summary = {
            "status": status,
            "steps": self.progress.step,
            "epochs": self.progress.epoch,
            "processes": self.distributed.world_size,
            "device": self._device_name,
            "threads": self.distributed.threads,
            "seconds": round(time.monotonic() - self._started_at, 1),
            "samples_per_s": speed,
            "guard_seconds": round(self.guard_seconds, 2),
            "peak_memory_mib": [round(peak, 1) for peak in self._peak_memory],
            "best_epoch": self.progress.best_epoch,
            "best_step": self.progress.best_step,
            "chosen_by": f"val/{self.recipe.monitor}" if self.progress.best_epoch else None,
            "val": self.progress.val,
            "test": self.progress.test or {},
            "warnings": list(
                dict.fromkeys([*self.progress.changes, *self.progress.findings.values(), *self._warnings])
            ),
            "skipped": dict(self.recipe.skipped),
            "changes": self.progress.changes,
            "optimizers": self.progress.optimizers,
        }
        if self.distributed.core_sharing.fewest_threads < self.distributed.threads:
            summary["fewest_threads"] = self.distributed.core_sharing.fewest_threads
        if self.options.shards:
            summary["shards"] = self.options.shards
            summary["environment"] = dict(self.environment)
        return summary

    def _print_results(self, summary: dict[str, Any], folder: RunFolder) -> None:
        status = summary["status"]
        progress_text = f"at step {summary['steps']}, after {summary['seconds']:.0f} s"
        if self._totals.steps:
            progress_text += f", at {summary['samples_per_s']:.0f} samples/s"
        val_text = format_scores(summary["val"])
        if val_text and status == "done" and summary["best_epoch"]:
            when = f"step {summary['best_step']}" if self.options.val_every else f"epoch {summary['best_epoch']}"
            val_text += f" (best weights, {when}; {self.recipe.monitor} here chose them, so it is optimistic)"

        lines = {
            status: progress_text,
            "val": val_text,
            "test": format_scores(summary["test"]),
            "sha256": summary.get("weights_sha256"),
            "memory": f"peak {', '.join(f'{peak:.0f}' for peak in self._peak_memory)} MiB",
            "report": str(folder.path / REPORT),
        }
        if status != "done":
            world_size = self.distributed.world_size
            machines = 1 if self.distributed.is_single_machine else max(2, world_size // local_world_size())
            lines["resume"] = self.options.how_to_resume(folder.path, world_size, machines)
        self.console.print("")
        self.console.print_labelled(lines)


def _size_text(dataset: Any) -> str:
    length = length_of(dataset)
    return "streamed" if length is None else f"{length:,}"


class _LogHandler(logging.Handler):
    """Shows every rank's warnings, and each of the main rank's other messages once."""

    def __init__(self, logger: MetricsLogger) -> None:
        super().__init__()
        self.logger = logger
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        distributed = self.logger.distributed
        if record.levelno >= logging.WARNING and distributed.is_main:
            self.logger.warn(text, "model")
        elif record.levelno >= logging.WARNING:
            warn(f"rank {distributed.rank}: {text}")
        elif distributed.is_main and text not in self.shown:
            self.shown.add(text)
            self.logger.console.print_labelled({"using": text})
