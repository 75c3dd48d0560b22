"""The hook that logs a run. Every rank measures, and the main rank shows and records what they found."""

import logging
import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..batching.batch import Batch
from ..batching.loaders import count_epochs
from ..checkpoint.run_folder import REPORT, RunFolder, read_metrics
from ..distributed.context import DistributedContext
from ..errors import RunError, warn
from ..hooks import Hook, Outcome
from ..options import Options
from ..privacy import hide_secrets
from ..progress import Progress, Scores
from ..trainer import Trainer
from .banner import describe_job, describe_results
from .console import Console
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


class MetricsLogger(Hook):
    """Only the main rank has a `folder`, and writes."""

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
        self.hooks: Sequence[Hook] = ()
        self.console = Console()
        self.resource_warnings = ResourceWarnings()
        self.trackers = Trackers(options, partial(self.on_warning, "tracker"))

        # The totals of this job so far, and what they were at three earlier moments.
        self._totals = StepTotals()
        self._after_warmup = StepTotals()
        self._at_epoch_start = StepTotals()
        self._at_last_row = StepTotals()

        self._latest_means: Scores = {}
        self._started_at = time.monotonic()
        self._peak_memory = [0.0] * distributed.world_size
        self._warnings: dict[str, str] = {}  # The id of each, by its text.
        self._split = ""
        self._is_running = False
        self._step_started_at = 0.0
        device = distributed.device
        self._device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

    def on_start(self, trainer: Trainer) -> None:
        self.recipe = trainer.recipe
        self.hooks = trainer.hooks
        if not self.folder:
            return
        options = self.options
        progress = self.progress
        self.folder.truncate_metrics(progress.rows, progress.step)
        self.folder.write_config(options)
        self.folder.write_summary(self._summary("running"))

        lines = describe_job(trainer, self._device_name, self.folder.path)
        self.console.print_labelled(lines | self.trackers.start(self.folder.path, progress.run_id))

        self._is_running = True
        self.trackers.log_warnings(self._ids_of_warnings())
        last_steps = [options.max_steps] if options.max_steps else []
        steps_per_epoch = trainer.phase.steps_per_epoch
        if steps_per_epoch:
            steps_left = (count_epochs(self.recipe, options) - progress.epoch) * steps_per_epoch - progress.batch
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

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        self._step_started_at = time.perf_counter()

    def after_step(self, trainer: Trainer, totals: Scores, samples: int) -> None:
        step = StepTotals(
            steps=1,
            samples=samples,
            samples_with_loss=samples if "loss" in totals else 0,
            loss=totals.get("loss", 0),
            compute_seconds=time.perf_counter() - self._step_started_at,
            data_seconds=trainer.train_loader.wait_seconds,
        )
        self._totals = self._totals.plus(step)
        if self._totals.steps == WARMUP_STEPS:
            self._after_warmup = self._totals
        if self.folder and trainer.splitter.description != self._split:
            self._split = trainer.splitter.description
            self.console.print_labelled({"split": self._split})
        if self.folder and self.console.is_refresh_due():
            self._show_step(trainer.phase.epoch_title)

    def on_row(self, trainer: Trainer, val: Scores, *, ends_period: bool) -> None:
        rates = trainer.phase.schedules.set_step(self.progress.phase_step - 1, self.progress.phase_epoch)
        totals = self._totals.since(self._at_last_row)
        self._at_last_row = self._totals
        stats = self.distributed.all_gather_object(read_rank_stats(self.distributed.device, totals.data_seconds))
        self._update_peak_memory([rank_stats.peak_mib for rank_stats in stats])
        if not self.folder:
            return

        row = {"step": self.progress.step, "epoch": self.progress.epoch + 1, "phase": trainer.phase.spec.name, **rates}
        self._latest_means = self.progress.training_means()
        row |= {f"train/{name}": value for name, value in self._latest_means.items()}
        row |= {f"val/{name}": value for name, value in val.items()}
        row |= {"samples_per_s": totals.samples_per_second or None}
        row |= stats_columns(stats, totals.seconds)
        if ends_period:
            row |= self._hash_of_weights(trainer)
        self.folder.append_metrics(row)
        self.trackers.log(row)

        for rule, warning in self.resource_warnings.check(stats, totals.seconds).items():
            self.on_warning(rule, warning)
        diagnosis = self.recipe.diagnose(row) if self.recipe.diagnose else None
        if diagnosis:
            self.on_warning("diagnosis", diagnosis)

    def on_period_end(self, trainer: Trainer, val: Scores, *, is_best: bool) -> None:
        if self.folder:
            title = trainer.phase.epoch_title
            if self.options.val_every and self.progress.validated_step == self.progress.step:
                title += f", step {self.progress.step}"
            self._show_step(title)
            losses = {"loss": self._totals.since(self._at_epoch_start).mean_loss}
            if math.isnan(losses["loss"]):  # Several updates have a loss each, and a local rule need not have any.
                losses = {name: value for name, value in self._latest_means.items() if name.endswith("_loss")}
            self.console.show_epoch(title, losses, val, is_best)
        self._at_epoch_start = self._totals

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        """Log the last row, write the summary and the report, print the results, and close the trackers."""
        if self.progress.unlogged_samples:
            # This row is not counted in `progress`, so a resumed run drops it.
            has_validated = outcome.status == "paused"
            self.on_row(trainer, outcome.val if has_validated else {}, ends_period=True)
        peak_mib = read_rank_stats(self.distributed.device).peak_mib
        self._update_peak_memory(self.distributed.all_gather_object(peak_mib))
        if not self.folder:
            return
        self._is_running = False
        self.console.close()
        summary = self._summary(outcome.status) | {"val": outcome.val} | self._hash_of_weights(trainer)
        self.folder.write_summary(summary)
        report = render_report(
            title=self.folder.path.resolve().name,
            summary=summary,
            rows=read_metrics(self.folder.path),
            pictures=render_pictures(outcome.pictures),
            options=self.options.stored(),
        )
        self.folder.write(REPORT, report)
        self.console.print("")
        self.console.print_labelled(describe_results(trainer, summary, self.folder.path))

        self.trackers.log_images(image_grids(outcome.pictures), self.progress.step)
        self.trackers.finish(self._for_trackers(summary), timeout=3 if outcome.signal else 120)

    def record_failure(self, message: str) -> None:
        """Record a failure, as far as that is still possible. This is not a collective."""
        if self.folder and self.hooks:  # Without those, the run has not started.
            self._is_running = False
            self.console.close()
            summary = self._summary("failed") | {"error": hide_secrets(message, self.options.secret_texts())}
            with suppress(RunError):
                self.folder.write_summary(summary)
            self.trackers.finish(self._for_trackers(summary), timeout=3)

    def on_warning(self, rule: str, text: str) -> None:
        """Show a warning once, and keep it for the summary. It may name files, so a tracker gets only its id."""
        text = hide_secrets(text, self.options.secret_texts())
        if not self.folder or text in self._warnings:
            return
        self._warnings[text] = rule
        warn(text)
        if self._is_running:  # The job may yet be killed, so this does not wait for its end.
            self.trackers.log_warnings(self._ids_of_warnings())
            with suppress(RunError):
                self.folder.write_summary(self._summary("running"))

    def on_new_options(self, changes: Mapping[str, Any]) -> None:
        self.options = self.options.model_copy(update=changes)
        if self.folder:
            self.folder.write_config(self.options)

    def _all_warnings(self) -> dict[str, str]:
        """Return the id of each, by its text. The checkpoint has kept some from earlier jobs."""
        warnings = dict.fromkeys(self.progress.changes, "changed")
        warnings |= {text: key.partition(" at ")[0] for key, text in self.progress.findings.items()}
        return warnings | self._warnings

    def _ids_of_warnings(self) -> list[str]:
        return sorted(set(self._all_warnings().values()))

    def _hash_of_weights(self, trainer: Trainer) -> dict[str, str]:
        """Without --shards, a hash would change with the number of processes or threads."""
        return {"weights_sha256": trainer.weights.sha256()} if self.options.shards else {}

    def _for_trackers(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        public = {name: summary[name] for name in PUBLIC_IN_SUMMARY if name in summary}
        return public | {"warnings": self._ids_of_warnings()}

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
            "peak_memory_mib": [round(peak, 1) for peak in self._peak_memory],
            "best_epoch": self.progress.best_epoch,
            "best_step": self.progress.best_step,
            "chosen_by": f"val/{self.recipe.monitor}" if self.progress.best_epoch else None,
            "val": self.progress.val,
            "test": self.progress.test or {},
            "warnings": list(self._all_warnings()),
            "findings": [{"id": rule, "message": text} for text, rule in self._all_warnings().items()],
            "skipped": dict(self.recipe.skipped),
            "changes": self.progress.changes,
            "optimizers": self.progress.optimizers,
            "split": self._split,
        }
        for hook in self.hooks:
            summary |= hook.summary()
        if self.options.shards:
            summary["shards"] = self.options.shards
            summary["environment"] = dict(self.environment)
        return summary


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
            self.logger.on_warning("model", text)
        elif record.levelno >= logging.WARNING:
            warn(f"rank {distributed.rank}: {text}")
        elif distributed.is_main and text not in self.shown:
            self.shown.add(text)
            self.logger.console.print_labelled({"using": text})
