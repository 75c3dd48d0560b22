"""The training loop. It knows phases, epochs and steps, and leaves what happens in a step to `steps.py`."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .batching.loader import Batch
from .batching.loaders import Loaders, count_steps_per_epoch, count_total_steps
from .callbacks.dataset_changes import DatasetChanges
from .callbacks.ema import ExponentialMovingAverage
from .callbacks.hooks import Callbacks
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.kept_weights import KeptWeights
from .checkpoint.optimizer_settings import as_record, describe_optimizer, optimizer_changes
from .checkpoint.optimizer_state import load_optimizer_state, optimizer_state
from .checkpoint.progress import Progress, Scores
from .checkpoint.python_state import PythonState
from .distributed.context import GRADIENT, DistributedContext
from .distributed.watchdog import Watchdog
from .errors import Pause, RunError, StopWithError, UsageError, another_run
from .evaluation import Evaluator
from .guards.guards import Guards
from .introspection import recipe_scopes
from .invariance.global_augment import augment_global_batch
from .invariance.micro_batch import MicroBatchContext
from .invariance.terms import NO_GRADIENT, StepOutputs, Sums, add_up_shards, divide_means
from .metrics.chance import chance_warning
from .metrics.logger import MetricsLogger, StepTotals
from .metrics.non_finite import non_finite_error, non_finite_parameters, reduce_to_scalar
from .metrics.profiling import StepProfiler
from .optim import PhaseLength, PhaseSchedules, preserve_learning_rates
from .options import Options
from .recipe import FINAL_LOSS, Phase, Pictures, Recipe, all_phases, single_updates, term_name
from .step_variants.choose import make_train_step

UNKNOWN_STEPS = 10**6  # This stands for the last step of a stream that has no length.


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
        frozen_base: Mapping[str, int],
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
        if options.patience and recipe.monitor == "loss" and all(phase.updates for phase in self.phases):
            example = term_name(single_updates(self.phases[-1])[-1], "loss")
            raise UsageError(
                '--patience watches the score "loss", which a recipe with `updates` does not have. '
                f'Name another in the recipe, such as monitor="{example}".'
            )
        self.steps_per_epoch = count_steps_per_epoch(recipe, options)
        self.total_steps = count_total_steps(recipe, options)
        if progress.phase_start is None:
            progress.phase_start = progress.step - progress.phase_epoch * (self.steps_per_epoch or 0) - progress.batch

        self.loaders = Loaders(recipe, options, distributed)
        self.train_loader = self.loaders.get(recipe.train, training=True)
        self.evaluator = Evaluator(recipe, context, self.loaders, distributed, after_batch=self._pause_on_signal)
        self._trainable = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        self._non_finite_at_start = non_finite_parameters(self.model)

        callbacks = list(recipe.callbacks)
        ema = None
        if options.ema:
            trained = set().union(*map(self._trained_in, self.phases))
            ema = ExponentialMovingAverage(self.model, options.ema, trained)
            callbacks.append(ema)
        self.dataset_changes = DatasetChanges(recipe, on_change=self.loaders.reload)
        self.callbacks = Callbacks(callbacks, options.seed, context, distributed, progress, self.dataset_changes)
        self._warn_of_state = partial(logger.warn, kind="unsaved-state")
        self.weights = KeptWeights(self.model, ema, frozen_base, self._warn_of_state)
        self.guards = Guards(recipe, context, options, distributed, progress, logger)
        self.profiler = StepProfiler(distributed, logger, is_enabled=options.profile)

        self._has_validated = False  # In this job.
        self._phase_cleanup = ExitStack()
        self._begin_phase()
        self.python_state = PythonState(
            partial(recipe_scopes, recipe), warn=self._warn_of_state, model=self.model, device=distributed.device
        )

    def run(self) -> int:
        """Train, test and save. Returns the exit status of the job."""
        self.watchdog.heartbeat()
        self.distributed.core_sharing.update()
        error = None
        try:
            if self.progress.has_outdated_scores:
                self._score_best_weights_anew()
            self.fit()
            self.profiler.finish()
            self.test()
            status = "done"
        except StopWithError as stop:
            status = "failed"
            error = stop.error
        except Pause:
            status = "stopped" if self.checkpointer.stop_signal else "paused"

        # Save before anything else, since a launcher may allow only five seconds after SIGTERM.
        self._save(is_last=True)
        self.profiler.finish()
        stop_signal = self.checkpointer.stop_signal
        error = error or self._strict_error()
        self._write_results("failed" if error else status)
        if error:
            self.distributed.barrier()  # The failure ends every rank, so the main rank must have written the report.
            raise error
        if status == "stopped" and stop_signal:
            return 128 + stop_signal
        return 0

    def fit(self) -> None:
        """Train to the end of the last phase, or raise `Pause`."""
        progress = self.progress
        while True:
            while progress.phase_epoch < self.epochs and (progress.batch or not self._should_stop_early()):
                self._train_epoch()
                self._end_epoch()
            if progress.phase + 1 == len(self.phases) or progress.is_stopped_by_callback:
                return
            progress.enter_next_phase()
            self.weights.best = None
            self.distributed.accelerator.free_memory()  # This lets go of the last phase's DDP wrapper.
            self._begin_phase()

    def _train_epoch(self) -> None:
        progress = self.progress
        if self._is_validation_due():  # The job before this one was stopped while it validated.
            self._validate_and_log()
        if self._should_stop_early():
            return

        self.recipe._modes.train()
        for batch in self.train_loader.batches(progress.epoch, start=progress.batch):
            self._save_or_pause()
            is_last_step = self._is_last_step()
            if is_last_step or not self.profiler.is_running:
                self.guards.before_step(batch, is_last_step=is_last_step)
            self._stop_if_strict()
            with self.profiler.step(self.train_loader.wait_seconds, is_last_step=is_last_step):
                self._train_batch(batch)

            if progress.has_finished_batches:
                continue  # The loader ends now, and `_end_epoch` logs this step's row.
            if self._is_validation_due():
                self._validate_and_log()
                self.recipe._modes.train()
            elif progress.step % self.options.log_every == 0 and not self._should_stop_early():
                self._log_row(val={}, with_hash=False)
                progress.count_row()
            if self._should_stop_early():
                return

    def _train_batch(self, batch: Batch) -> None:
        started = time.perf_counter()
        progress = self.progress
        if self.recipe._batching.augment_mixes_samples and not self.options.shards:
            batch = augment_global_batch(batch, self.context, self.distributed)

        self.schedules.set_step(progress.phase_step, progress.phase_epoch)
        totals = self.step.train_step(batch, self._reduce_and_check)

        samples = batch[0].global_batch_size
        progress.count_step(totals, samples, has_all_terms=not self.phase.updates)
        progress.has_finished_batches = progress.batch == self.train_loader.epoch_length
        self._update_counters()
        self.callbacks.on_step_end(totals, samples)

        guard_seconds = self.guards.seconds - self.logger.guard_seconds
        self.logger.guard_seconds = self.guards.seconds
        step_totals = StepTotals(
            steps=1,
            samples=samples,
            samples_with_loss=samples if "loss" in totals else 0,
            loss=totals.get("loss", 0),
            compute_seconds=time.perf_counter() - started + guard_seconds,
            data_seconds=self.train_loader.wait_seconds,
        )
        self.logger.count_step(self._epoch_title(), step_totals)

    def _reduce_and_check(self, outputs: StepOutputs, gradients: Sequence[Tensor]) -> Scores:
        """Sum the step's terms over the ranks, and raise on all of them if the loss or the gradient is not finite.

        This is the only place where a step waits for the device.
        """
        scalars = {name: value for name, value in outputs.sums.items() if value.dim() == 0}
        totals = self._all_reduce_with_votes(scalars | {GRADIENT: reduce_to_scalar(gradients)})
        gradient = totals.pop(GRADIENT)
        totals = divide_means(add_up_shards(totals), outputs.batch[0].global_batch_size)

        if not math.isfinite(totals.get("loss", 0)):
            culprit = "loss"
        elif not math.isfinite(gradient) and not self.step.skips_overflow():
            culprit = "gradient"
        elif totals.get("loss") and self.step.lacks_gradients():  # A loss of 0 may mean that no sample counts.
            raise UsageError(NO_GRADIENT)
        else:
            return totals
        raise non_finite_error(culprit, self.progress.step + 1, outputs, self.recipe.train, self.distributed)

    def _end_epoch(self) -> None:
        progress = self.progress
        is_last_epoch = progress.phase_epoch + 1 == self.epochs or progress.is_stopped_by_callback
        if not self._should_stop_early():
            progress.has_finished_batches = True
            self._update_counters()

        is_due = is_last_epoch or not self.options.val_every or self._is_validation_due()
        if is_due and progress.validated_step != progress.step:
            self._validate_and_log()
        elif progress.unlogged_samples:
            self._log_row(val={})
            progress.count_row()
            self.logger.show_epoch(self._epoch_title(), val={}, is_best=False)
        progress.count_epoch()
        self._update_counters()

    def _is_validation_due(self) -> bool:
        """Whether --val-every asks for a validation that has not been done yet."""
        every = self.options.val_every
        progress = self.progress
        return every is not None and progress.step % every == 0 and progress.validated_step != progress.step

    def _validate_and_log(self) -> None:
        progress = self.progress
        every = self.options.val_every
        number = progress.step // every if every else progress.epoch + 1
        probe = self.recipe.probe
        is_probe_due = probe is not None and number % probe.every == 0

        if self.recipe.val is not None and not self._has_validated:
            self._has_validated = True
            self._save(is_last=False)  # If one bad file ends the validation, the training so far is not lost.
        with self.weights.using_validated():
            val = self.validate(with_probe=is_probe_due)
            val = self.callbacks.on_validation_end(val)
        self._log_row(val)
        progress.count_row()
        self.schedules.count_validation(val)

        is_best = progress.count_validation(val, self.recipe.monitor, self.recipe.maximize)
        if is_best:
            self.weights.keep_as_best()
        title = f"{self._epoch_title()}, step {progress.step}" if every else self._epoch_title()
        self.logger.show_epoch(title, val, is_best)
        if val and (probe is None or is_probe_due):
            self._check_monitored_score(val)

    def _check_monitored_score(self, val: Scores) -> None:
        """Without that score, no epoch would ever be chosen as the best."""
        name = self.recipe.monitor
        is_last_phase = self.progress.phase + 1 == len(self.phases)
        if name in val and math.isnan(val[name]):
            self.logger.warn(
                f"The monitored score {name!r} is NaN, so such an epoch is never chosen as the best, and early "
                "stopping cannot work. A mean over no samples is NaN: return counts from `metrics`, and divide in "
                "`summarize`.",
                "nan-score",
            )
        elif name not in (None, "loss", *val) and is_last_phase:
            raise StopWithError(
                UsageError(f"The recipe monitors {name!r}, but its scores are {', '.join(sorted(val))}.")
            )

    def validate(self, *, with_probe: bool) -> Scores:
        scores = self.evaluator.scores(self.recipe.val, self.step)
        if self.recipe.monitor == FINAL_LOSS and "loss" in scores:
            scores[FINAL_LOSS] = self._loss_at_end_of_schedule()
        if with_probe:
            scores |= self.evaluator.probe(self.recipe.val)
        return scores

    def _loss_at_end_of_schedule(self) -> float:
        """A loss that depends on the step can compare two epochs only if it is told the same step for both."""
        progress = self.progress
        last_epoch = progress.epoch - progress.phase_epoch + self.epochs
        steps = self.epochs * self.steps_per_epoch if self.steps_per_epoch else UNKNOWN_STEPS
        counters = self.context.counters
        self.context.counters = {**counters, "step": (progress.phase_start or 0) + steps, "epoch": last_epoch}
        try:
            return self.evaluator.scores(self.recipe.val, self.step)["loss"]
        finally:
            self.context.counters = counters

    def _score_best_weights_anew(self) -> None:
        progress = self.progress
        if progress.best_epoch is not None or progress.test is not None:
            with self.weights.using_best():
                progress.val |= self.validate(with_probe=False)
        progress.test = None
        progress.has_outdated_scores = False

    def test(self) -> None:
        """Score the best weights on the test split, unless an earlier job of this run has done so."""
        if self.progress.test is not None:
            return
        if self.recipe.test is not None or self.recipe.probe:
            self._save(is_last=False)  # If the test fails, the training is not lost.
        with self.weights.using_best():
            self.progress.val |= self.evaluator.probe(self.recipe.val)
            scores = self.evaluator.scores(self.recipe.test, self.step)
            self.progress.test = scores | self.evaluator.probe(self.recipe.test)

    def state_dict(self) -> dict[str, Any]:
        """Everything that resuming needs. The noise, and as a rule the data order, follow from `progress`."""
        warn = self._warn_of_state
        return {
            "progress": asdict(self.progress),
            "counters": dict(self.context.counters),
            **self.weights.state_dict(),
            "loader": self.train_loader.state_dict(self.progress.step),
            "schedules": self.schedules.state_dict(),
            "callbacks": self.callbacks.state_dict(warn),
            "python_state": self.python_state.state_dict(),
            "datasets": self.dataset_changes.state_dict(warn),
            "optimizer_settings": self.optimizer_settings,
            "later_optimizers": {
                name: optimizer_state(later, warn) for name, later in self._later_optimizers().items()
            },
            **self.step.state_dict(warn),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all but the model's weights and `progress`, which are needed before the trainer is made."""
        self.weights.load_state_dict(state)
        self.train_loader.load_state_dict(
            state.get("loader", {}), self.progress.step, self.watchdog.heartbeat, self._warn_of_state
        )
        self.dataset_changes.load_state_dict(state.get("datasets", {}))
        self.schedules.load_state_dict(state.get("schedules", {}))
        self.callbacks.load_state_dict(state.get("callbacks", []))
        self.step.load_state_dict(state)
        self.python_state.load_state_dict(state.get("python_state", {}))
        for name, optimizer in self._later_optimizers().items():
            if name in state.get("later_optimizers", {}):
                load_optimizer_state(optimizer, state["later_optimizers"][name])

    def compare_optimizers(self, state: dict[str, Any]) -> list[str]:
        """Return how the learning rates differ from a checkpoint's, and refuse any other change of an optimizer."""
        changes: dict[str, str] = {}
        for name, old in state.get("optimizer_settings", {}).items():
            latest = state["updates"][name] if self.phase.updates else state
            changes |= optimizer_changes(old, self.optimizer_settings[name], latest["groups"])
        if changes.keys() - {"lr"}:
            raise another_run(changes.values())
        return list(changes.values())

    def _later_optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizer objects that later phases will use. They may hold state from an earlier phase."""
        in_use = [update.optimizer for update in single_updates(self.phase)]
        later = {}
        for phase in self.phases[self.progress.phase + 1 :]:
            for update in single_updates(phase):
                name = f"{phase.name}/{update.name}" if phase.updates else phase.name
                if isinstance(update.optimizer, Optimizer) and update.optimizer not in in_use:
                    later[name] = update.optimizer
        return later

    def close(self) -> None:
        self.profiler.close()
        self._freeze_all_but(self._trainable)
        self._phase_cleanup.close()
        self.loaders.close()

    def _begin_phase(self) -> None:
        options = self.options
        self.phase = self.phases[self.progress.phase]
        self.epochs = self.phase.epochs or options.epochs
        self._freeze_all_but(self._needing_gradients_in(self.phase))

        self._phase_cleanup.close()
        for update in single_updates(self.phase):
            self._phase_cleanup.enter_context(preserve_learning_rates(update.optimizer))
        self.step = make_train_step(self.recipe, self.phase, options, self.distributed, self.context)
        length = PhaseLength(self.epochs, self.steps_per_epoch)
        self.schedules = PhaseSchedules(self.recipe, self.phase, self.step.optimizers, length, options)
        self._update_counters()

        groups = [group for optimizer in self.step.optimizers for group in optimizer.param_groups]
        optimized = {parameter for group in groups for parameter in group["params"]}
        self.recipe._modes.set_trained(self._trainable if self.phase.rule else optimized & self._trained_in(self.phase))

        self.optimizer_settings = {}
        updates = single_updates(self.phase)
        for update, optimizer, schedule in zip(updates, self.step.optimizers, self.schedules.names, strict=True):
            settings = describe_optimizer(self.model, optimizer) | {"schedule": schedule}
            self.optimizer_settings[update.name] = settings
            name = f"{self.phase.name}/{update.name}" if self.phase.updates and self.recipe.phases else update.name
            if self.progress.test is None or self.progress.phase_epoch < self.epochs:  # It will take steps.
                self.progress.optimizers[name] = as_record(settings)

    def _needing_gradients_in(self, phase: Phase) -> set[nn.Parameter]:
        return set(phase.parameters(self.model)) if phase.parameters else self._trainable

    def _trained_in(self, phase: Phase) -> set[nn.Parameter]:
        """A local rule may change any parameter."""
        return set(self.model.parameters()) if phase.rule else self._needing_gradients_in(phase)

    def _update_counters(self) -> None:
        """Tell the recipe's functions how many steps and epochs are complete."""
        progress = self.progress
        epoch = progress.epoch + progress.has_finished_batches
        self.context.counters = {"step": progress.step, "epoch": epoch, "total_steps": self.total_steps}
        self.context.phase_step = progress.phase_step

    def _should_stop_early(self) -> bool:
        return self.progress.should_stop_early(self.options.patience)

    def _freeze_all_but(self, trainable: set[nn.Parameter]) -> None:
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter in trainable)

    def _save_or_pause(self) -> None:
        max_steps = self.options.max_steps or math.inf
        if self.checkpointer.stop_signal or self.progress.step >= max_steps:
            raise Pause
        if self.checkpointer.is_due(self.progress.step):
            self._save(is_last=False)

    def _save(self, *, is_last: bool) -> None:
        self.guards.compare_replicas()
        with self.watchdog.saving():
            if self.distributed.is_main:
                self._require_finite_parameters()
            self.checkpointer.save(self.state_dict, self.progress.step, is_last=is_last)

    def _require_finite_parameters(self) -> None:
        """A finite gradient can still make a weight overflow, and that must not replace a good checkpoint."""
        for name in non_finite_parameters(self.model):
            if name not in self._non_finite_at_start:
                raise RunError(
                    f"{name} is not finite after step {self.progress.step}, so nothing was saved. "
                    "Run again with --resume and a lower --lr."
                )

    def _stop_if_strict(self) -> None:
        error = self._strict_error()
        if error:
            raise StopWithError(error)

    def _strict_error(self) -> RunError | None:
        if not self.options.strict or not self.guards.findings:
            return None
        return RunError(
            f"--strict stopped the run after step {self.progress.step}, with a checkpoint. Mend what the warning above "
            "names, or resume with --no-strict."
        )

    def _is_last_step(self) -> bool:
        """Whether the coming step is the last of this phase or of this job."""
        progress = self.progress
        is_last_epoch = progress.phase_epoch + 1 == self.epochs
        is_last_batch = progress.batch + 1 == self.train_loader.epoch_length
        return (is_last_epoch and is_last_batch) or progress.step + 1 == self.options.max_steps

    def _pause_on_signal(self) -> None:
        self._all_reduce_with_votes({})
        if self.checkpointer.stop_signal:
            raise Pause

    def _all_reduce_with_votes(self, scalars: Sums) -> Scores:
        """Sum `scalars` over the ranks. The same all-reduce carries the votes on whether to save, stop or check."""
        self.watchdog.heartbeat()
        self.distributed.core_sharing.update()
        votes = self.checkpointer.votes() | self.guards.votes()
        totals = self.distributed.all_reduce_scalars(scalars, votes)
        counted = {name: totals.pop(name) for name in votes}
        self.checkpointer.count_votes(counted)
        self.guards.count_votes(counted)
        return totals

    def _log_row(self, val: Scores, *, with_hash: bool = True) -> None:
        rates = self.schedules.set_step(self.progress.phase_step - 1, self.progress.phase_epoch)
        self.logger.log_row(self.phase.name, rates, val, self._hash_weights() if with_hash else None)

    def _hash_weights(self) -> str | None:
        """Without --shards, a hash would change with the number of processes or threads."""
        return self.weights.sha256() if self.options.shards and self.distributed.is_main else None

    def _write_results(self, status: str) -> None:
        """Log the last row, and write the summary and the report. A job that was told to stop skips what is slow."""
        weights_sha256 = self._hash_weights()
        val = self.progress.val
        if status == "paused":
            with suppress(Pause), self.weights.using_validated():
                val = self.validate(with_probe=True)
        if self.progress.unlogged_samples:
            # This row is not counted in `progress`, so a resumed run drops it.
            self._log_row(val if status == "paused" else {})

        warning = chance_warning(self.recipe, val) if status == "done" and self.distributed.is_main else None
        if warning:
            self.logger.warn(warning, "chance")

        pictures: Pictures = {}
        with suppress(Pause):
            if status == "done":
                with self.weights.using_best():
                    pictures = self.evaluator.pictures(self.options, self.step)
            elif status == "paused":
                with self.weights.using_validated():
                    pictures = self.evaluator.pictures(self.options, self.step)
        self.watchdog.disable_timeout()
        self.logger.guard_seconds = self.guards.seconds
        self.logger.finish(status, val, pictures, weights_sha256)

    def _epoch_title(self) -> str:
        title = f"epoch {self.progress.phase_epoch + 1}/{self.epochs}"
        return f"{self.phase.name} {title}" if self.recipe.phases else title
