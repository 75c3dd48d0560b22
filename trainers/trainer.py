"""The training loop. It knows phases, epochs and steps, and leaves what happens in a step to `steps.py`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from .batching.loader import Batch, Loaders
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.progress import Progress, Scores
from .checkpoint.weights import copy_weights
from .distributed.context import DistributedContext
from .distributed.watchdog import Watchdog
from .evaluation import Evaluator
from .invariance.micro_batch import MicroBatchContext
from .invariance.terms import StepOutputs, Sums
from .metrics.logger import MetricsLogger, StepTotals
from .metrics.non_finite import non_finite_error
from .optim import LRSchedule
from .options import Options
from .recipe import Pictures, Recipe, all_phases
from .steps import make_train_step

GRAD_NORM = "/grad_norm"  # The slash keeps it apart from the names of a recipe's terms.


class Pause(Exception):
    """Raised on all ranks at the same step, at a point from which the run can resume."""


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        context: MicroBatchContext,
        options: Options,
        distributed: DistributedContext,
        progress: Progress,
        logger: MetricsLogger,
        checkpointer: Checkpointer,
        watchdog: Watchdog,
    ) -> None:
        self.recipe = recipe
        self.context = context
        self.options = options
        self.distributed = distributed
        self.progress = progress
        self.logger = logger
        self.checkpointer = checkpointer
        self.watchdog = watchdog

        self.model = recipe.model
        self.phases = all_phases(recipe)
        self.loaders = Loaders(recipe.collate, options, distributed)
        self.train_loader = self.loaders.get(recipe.train, training=True)
        self.evaluator = Evaluator(recipe, context, self.loaders, distributed, after_batch=self._pause_on_signal)
        self.best_weights: dict[str, Tensor] | None = None
        self._trainable = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        self._begin_phase()

    def run(self) -> int:
        """Train, test and save. Returns the exit status of the job."""
        self.watchdog.heartbeat()
        try:
            self.fit()
            self.test()
            status = "done"
        except Pause:
            status = "stopped" if self.checkpointer.stop_signal else "paused"

        # Save before anything else, since a launcher may allow only five seconds after SIGTERM.
        self.checkpointer.save(self.state_dict())
        stop_signal = self.checkpointer.stop_signal
        self._write_results(status)
        if status == "stopped" and stop_signal:
            return 128 + stop_signal
        return 0

    def fit(self) -> None:
        """Train to the end of the last phase, or raise `Pause`."""
        progress = self.progress
        while True:
            while progress.phase_epoch < self.epochs and not progress.should_stop_early(self.options.patience):
                self._train_epoch()
                self._end_epoch()
            if progress.phase + 1 == len(self.phases):
                return
            progress.enter_next_phase()
            self.best_weights = None
            self.distributed.accelerator.free_memory()  # This lets go of the last phase's DDP wrapper.
            self._begin_phase()

    def _train_epoch(self) -> None:
        progress = self.progress
        self.model.train()
        for batch in self.train_loader.batches(progress.epoch, start=progress.batch):
            self._save_or_pause()
            self._train_batch(batch)
            is_last_batch = progress.batch == len(self.train_loader)  # Its row is logged with the validation scores.
            if progress.step % self.options.log_every == 0 and not is_last_batch:
                self._log_row(val={})
                progress.count_row()

    def _train_batch(self, batch: Batch) -> None:
        started = time.perf_counter()
        self.lr_schedule.set_step(self._steps_in_phase())
        totals = self.step.train_step(batch, self._reduce_and_check)

        samples = batch[0].global_batch_size
        self.progress.count_step(totals, samples)
        step_totals = StepTotals(
            steps=1,
            samples=samples,
            samples_with_loss=samples if "loss" in totals else 0,
            loss=totals.get("loss", 0),
            compute_seconds=time.perf_counter() - started,
            data_seconds=self.train_loader.wait_seconds,
        )
        self.logger.count_step(self._epoch_title(), step_totals)

    def _reduce_and_check(self, outputs: StepOutputs, grad_norm: Tensor) -> Scores:
        """Sum the step's terms over the ranks, and raise on all of them if the loss or the gradient is not finite.

        This is the only place where a step waits for the device.
        """
        scalars = {name: value for name, value in outputs.sums.items() if value.dim() == 0}
        totals = self._all_reduce_with_votes(scalars | {GRAD_NORM: grad_norm.reshape(())})
        total_norm = totals.pop(GRAD_NORM)

        if not math.isfinite(totals.get("loss", 0)):
            culprit = "loss"
        elif not math.isfinite(total_norm) and not self.step.skips_overflow():
            culprit = "gradient"
        else:
            return totals
        raise non_finite_error(culprit, self.progress.step + 1, outputs, self.recipe.train, self.distributed)

    def _end_epoch(self) -> None:
        title = self._epoch_title()
        probe = self.recipe.probe
        is_probe_due = probe is not None and (self.progress.epoch + 1) % probe.every == 0
        val = self.validate(with_probe=is_probe_due)
        self._log_row(val)
        self.progress.count_row()

        is_best = self.progress.count_epoch(val, self.recipe.monitor, self.recipe.maximize)
        if is_best:
            self.best_weights = copy_weights(self.model.state_dict())
        self.logger.show_epoch(title, val, is_best)

    def validate(self, *, with_probe: bool) -> Scores:
        scores = self.evaluator.scores(self.recipe.val, self.step)
        if with_probe:
            scores |= self.evaluator.probe(self.recipe.val)
        return scores

    def test(self) -> None:
        """Score the best weights on the test split, unless an earlier job of this run has done so."""
        if self.progress.test is not None:
            return
        with self._using_best_weights():
            self.progress.val |= self.evaluator.probe(self.recipe.val)
            scores = self.evaluator.scores(self.recipe.test, self.step)
            self.progress.test = scores | self.evaluator.probe(self.recipe.test)

    def state_dict(self) -> dict[str, Any]:
        """Everything that resuming needs. The data order and the noise follow from `progress`."""
        return {
            "progress": asdict(self.progress),
            "model": self.model.state_dict(),
            "best": self.best_weights,
            **self.step.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all but the model's weights and `progress`, which are needed before the trainer is made."""
        self.best_weights = state["best"]
        self.step.load_state_dict(state)

    def close(self) -> None:
        self._freeze_all_but(self._trainable)
        self.loaders.close()

    def _begin_phase(self) -> None:
        options = self.options
        self.phase = self.phases[self.progress.phase]
        self.epochs = self.phase.epochs or options.epochs
        if self.phase.parameters:
            self._freeze_all_but(set(self.phase.parameters(self.model)))
        else:
            self._freeze_all_but(self._trainable)

        self.step = make_train_step(self.recipe, self.phase, options, self.distributed, self.context)
        self.lr_schedule = LRSchedule(
            self.step.optimizer,
            self.phase.schedule or options.schedule,
            steps_per_epoch=len(self.train_loader),
            epochs=self.epochs,
            warmup=options.warmup,
        )

    def _freeze_all_but(self, trainable: set[nn.Parameter]) -> None:
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter in trainable)

    def _save_or_pause(self) -> None:
        max_steps = self.options.max_steps or math.inf
        if self.checkpointer.stop_signal or self.progress.step >= max_steps:
            raise Pause
        if self.checkpointer.is_due(self.progress.step):
            self.checkpointer.save(self.state_dict())

    def _pause_on_signal(self) -> None:
        self._all_reduce_with_votes({})
        if self.checkpointer.stop_signal:
            raise Pause

    def _all_reduce_with_votes(self, scalars: Sums) -> Scores:
        """Sum `scalars` over the ranks. The same all-reduce carries each rank's vote on whether to save or stop."""
        self.watchdog.heartbeat()
        votes = self.checkpointer.votes()
        totals = self.distributed.all_reduce_scalars(scalars, votes)
        self.checkpointer.count_votes({name: totals.pop(name) for name in votes})
        return totals

    def _log_row(self, val: Scores) -> None:
        lr = self.lr_schedule.set_step(self._steps_in_phase() - 1)
        self.logger.log_row(self.phase.name, lr, val)

    def _write_results(self, status: str) -> None:
        """Log the last row, and write the summary and the report. A job that was told to stop skips what is slow."""
        val = self.progress.val
        if status == "paused":
            with suppress(Pause):
                val = self.validate(with_probe=True)
        if self.progress.unlogged_samples:
            # This row is not counted in `progress`, so a resumed run drops it.
            self._log_row(val if status == "paused" else {})

        pictures: Pictures = {}
        with suppress(Pause):
            if status == "done":
                with self._using_best_weights():
                    pictures = self.evaluator.pictures(self.options, self.step)
            elif status == "paused":
                pictures = self.evaluator.pictures(self.options, self.step)
        self.watchdog.disable_timeout()
        self.logger.finish(status, val, pictures)

    @contextmanager
    def _using_best_weights(self) -> Iterator[None]:
        if not self.best_weights:
            yield
            return
        last_weights = copy_weights(self.model.state_dict())
        self.model.load_state_dict(self.best_weights)
        try:
            yield
        finally:
            self.model.load_state_dict(last_weights)

    def _steps_in_phase(self) -> int:
        return self.progress.phase_epoch * len(self.train_loader) + self.progress.batch

    def _epoch_title(self) -> str:
        title = f"epoch {self.progress.phase_epoch + 1}/{self.epochs}"
        return f"{self.phase.name} {title}" if self.recipe.phases else title
