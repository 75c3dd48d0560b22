"""The training loop. It knows phases, epochs and steps.

A batch comes from `batching/loader.py`, and `steps/backprop.py` takes it to `optimizer.step`. Saving, logging,
profiling, the guards and signals are no part of the loop. They attach to it through `hooks.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from .batching.batch import Batch
from .batching.loaders import Loaders
from .callbacks.calling import Callbacks
from .distributed.context import GRADIENT
from .errors import Pause, StopForSignal, StopWithError, UsageError
from .evaluation import Evaluator
from .hooks import Hook, Outcome
from .invariance.terms import StepOutputs, Sums, add_up_shards, divide_means
from .kept_weights import KeptWeights
from .memory.recovery import Recovery, Task
from .memory.savings import Changes, Savings
from .options import Options
from .phase import CurrentPhase
from .progress import Progress, Scores
from .recipe import FINAL_LOSS, Recipe
from .state.python_state import PythonState
from .state.scopes import recipe_scopes
from .steps.non_finite import reduce_to_scalar, require_sound_step
from .steps.update import whole_state_on_main_rank


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        options: Options,
        savings: Savings,
        progress: Progress,
        hooks: Sequence[Hook],
    ) -> None:
        self.recipe = recipe
        self.model = recipe.model
        self.options = options
        self.savings = savings
        self.splitter = splitter = savings.splitter
        self.distributed = distributed = splitter.distributed
        self.context = context = splitter.context
        self.progress = progress
        self.hooks = hooks

        warn = partial(self.warn, "unsaved-state")
        self.loaders = Loaders(recipe, options, distributed, savings.micro_batch_limit)
        self.loaders.sends_samples = splitter.needs_global_batches()
        self.train_loader = self.loaders.get(recipe.train, training=True)
        self.phase = CurrentPhase(recipe, options, splitter, progress, warn)
        self._apply_savings()
        self.recovery = Recovery(recipe, savings, self._heartbeat, self._report_retry, self.phase.updates)
        self.evaluator = Evaluator(recipe, self.recovery, self.loaders, self._after_evaluation_batch)
        self.weights = KeptWeights(recipe, options.ema, self.phase.ever_trained(), warn)
        self.callbacks = Callbacks(recipe, self.weights.ema, self.loaders, context, progress, warn)
        scopes = partial(recipe_scopes, recipe)
        self.python_state = PythonState(scopes, warn=warn, model=self.model, device=distributed.device)
        self._has_validated = False  # In this job.

    def run(self) -> Outcome:
        """Train, test and save."""
        for hook in self.hooks:
            hook.on_start(self)
        try:
            self._update_outdated_scores()
            self.fit()
            self.test()
            outcome = Outcome(is_done=True)
        except StopWithError as stop:
            outcome = Outcome(error=stop.error)
        except StopForSignal as stop:
            outcome = Outcome(signal=stop.number)
        except Pause:
            outcome = Outcome()

        # Save before anything else, since a launcher may allow only five seconds after SIGTERM.
        self.save(is_last=True)
        self._add_results(outcome)
        for hook in reversed(self.hooks):
            hook.on_end(self, outcome)
        return outcome

    def fit(self) -> None:
        """Train to the end of the last phase, or raise `Pause`."""
        progress = self.progress
        while True:
            while progress.phase_epoch < self.phase.epochs and (progress.batch or not self._should_stop_early()):
                self._train_epoch()
                self._end_epoch()
            if self.phase.is_last or progress.is_stopped_by_callback:
                return
            self.enter_next_phase()

    def enter_next_phase(self) -> None:
        self.weights.best = None
        self.phase.enter_next()
        self._apply_savings()

    def _train_epoch(self) -> None:
        progress = self.progress
        if self._is_validation_due():  # The job before this one was stopped while it validated.
            self._validate_and_log()
        if self._should_stop_early():
            return

        self.recipe._modes.train()  # This is `model.train()`, but it leaves frozen parts in eval mode.
        for batch in self.train_loader.batches(progress.epoch, start=progress.batch):
            for hook in self.hooks:
                hook.before_step(self, batch)
            self._train_batch(batch)

            if progress.has_finished_batches:
                continue  # The loader ends now, and `_end_epoch` logs this step's row.
            if self._is_validation_due():
                self._validate_and_log()
                self.recipe._modes.train()
            elif progress.step % self.options.log_every == 0 and not self._should_stop_early():
                self._log_row(val={}, ends_period=False)
            if self._should_stop_early():
                return

    def _train_batch(self, batch: Batch) -> None:
        progress = self.progress
        self.phase.schedules.set_step(progress.phase_step, progress.phase_epoch)
        samples = batch[0].global_batch_size
        task = Task(f"step {progress.step + 1}", self.phase.step, samples)
        totals = self.recovery.until_it_fits(partial(self._learn_from, batch), task)

        progress.count_step(totals, samples, has_all_terms=not self.phase.spec.updates)
        progress.has_finished_batches = progress.batch == self.train_loader.epoch_length
        self.phase.update_counters()
        self.callbacks.on_step_end(totals, samples)
        for hook in self.hooks:
            hook.after_step(self, totals, samples)

    def _learn_from(self, batch: Batch, is_retry: bool) -> Scores:
        if is_retry:  # Memory has run out, and the batch may now be cut in another way.
            batch.clear()  # The loop still holds this list, and need not hold its samples.
            batch = self.train_loader.latest_again()
        return self.phase.step.learn_from(batch, self._reduce_and_check, self.recovery.begin_attempt)

    def _reduce_and_check(self, outputs: StepOutputs, gradients: Sequence[Tensor]) -> Scores:
        """Sum the step's terms over the ranks, and raise on all of them if the loss or the gradient is not finite.

        This is the only place where the loop waits for the device.
        """
        scalars = {name: value for name, value in outputs.sums.items() if value.dim() == 0}
        totals = self._all_reduce_with_votes(scalars | {GRADIENT: reduce_to_scalar(gradients)} | self.splitter.cues())
        self.recovery.end_attempt()  # Every rank has got this far, so none has run out of memory.
        gradient = totals.pop(GRADIENT)
        self.splitter.follow_cues(totals)
        totals = divide_means(add_up_shards(totals), outputs.batch[0].global_batch_size)
        require_sound_step(totals, gradient, self.progress.step + 1, self.phase.step, outputs, self.recipe.train)
        return totals

    def _end_epoch(self) -> None:
        progress = self.progress
        if not self._should_stop_early():
            progress.has_finished_batches = True
            self.phase.update_counters()

        is_last_epoch = self.phase.is_in_last_epoch or progress.is_stopped_by_callback
        is_due = is_last_epoch or not self.options.val_every or self._is_validation_due()
        if is_due and progress.validated_step != progress.step:
            self._validate_and_log()
        elif progress.unlogged_samples:
            self._log_row(val={}, ends_period=True)
            for hook in self.hooks:
                hook.on_period_end(self, val={}, is_best=False)
        progress.count_epoch()
        self.phase.update_counters()

    def _validate_and_log(self) -> None:
        progress = self.progress
        every = self.options.val_every
        number = progress.step // every if every else progress.epoch + 1
        probe = self.recipe.probe
        is_probe_due = probe is not None and number % probe.every == 0

        if self.recipe.val is not None and not self._has_validated:
            self._has_validated = True
            self.save()  # If one bad file ends the validation, the training so far is not lost.
        with self.weights.using_validated():
            val = self.validate(with_probe=is_probe_due)
            val = self.callbacks.on_validation_end(val)
        self._log_row(val, ends_period=True)
        self.phase.schedules.count_validation(val)

        is_best = progress.count_validation(val, self.recipe.monitor, self.recipe.maximize)
        if is_best:
            self.weights.keep_as_best()
        for hook in self.hooks:
            hook.on_period_end(self, val, is_best=is_best)
        if val and (probe is None or is_probe_due):
            self._require_monitored_score(val)

    def validate(self, *, with_probe: bool) -> Scores:
        scores = self.evaluator.scores(self.recipe.val, self.phase.step)
        if self.recipe.monitor == FINAL_LOSS and "loss" in scores:
            # A loss that depends on the step can compare two epochs only if it is told the same step for both.
            with self.context.counting(self.phase.final_counters()):
                scores[FINAL_LOSS] = self.evaluator.scores(self.recipe.val, self.phase.step)["loss"]
        if with_probe:
            scores |= self.evaluator.probe(self.recipe.val)
        return scores

    def test(self) -> None:
        """Score the best weights on the test split, unless an earlier job of this run has done so."""
        if self.progress.test is not None:
            return
        if self.recipe.test is not None or self.recipe.probe:
            self.save()  # If the test fails, the training is not lost.
        with self.weights.using_best():
            self.progress.val |= self.evaluator.probe(self.recipe.val)
            scores = self.evaluator.scores(self.recipe.test, self.phase.step)
            self.progress.test = scores | self.evaluator.probe(self.recipe.test)

    def save(self, *, is_last: bool = False) -> None:
        for hook in self.hooks:
            hook.before_save(self)
        with whole_state_on_main_rank(self.phase.updates()):
            for hook in self.hooks:
                hook.on_save(self, is_last=is_last)

    def warn(self, rule: str, text: str) -> None:
        """Show each text once in this job, and list it in summary.json. `rule` is an id from `checks/rules/`."""
        for hook in self.hooks:
            hook.on_warning(rule, text)

    def warn_once(self, rule: str, text: str, place: object = "") -> None:
        """Like `warn`, but only the first text for each rule and `place` counts, and a resumed run keeps it."""
        self.warn(rule, self.progress.findings.setdefault(f"{rule} at {place}", text))

    def is_last_step(self) -> bool:
        """Whether the coming step is the last of this phase or of this job."""
        is_last_batch = self.progress.batch + 1 == self.train_loader.epoch_length
        return (self.phase.is_in_last_epoch and is_last_batch) or self.progress.step + 1 == self.options.max_steps

    def state_dict(self) -> dict[str, Any]:
        """Everything that resuming needs. The noise, and as a rule the data order, follow from `progress`."""
        return {
            "progress": asdict(self.progress),
            "counters": dict(self.context.counters),
            "loader": self.train_loader.state_dict(self.progress.step),
            "python_state": self.python_state.state_dict(),
            "hooks": {type(hook).__name__: hook.state_dict() for hook in self.hooks if hook.state_dict()},
            **self.weights.state_dict(),
            **self.callbacks.state_dict(),
            **self.phase.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all but the model's weights and `progress`, which are needed before the trainer is made."""
        self.weights.load_state_dict(state)
        warn = partial(self.warn, "changed")
        self.train_loader.load_state_dict(state["loader"], self.progress.step, self._heartbeat, warn)
        self.callbacks.load_state_dict(state)
        self.phase.load_state_dict(state)
        self.python_state.load_state_dict(state["python_state"])
        for hook in self.hooks:
            if type(hook).__name__ in state["hooks"]:
                hook.load_state_dict(state["hooks"][type(hook).__name__])

    def close(self) -> None:
        for hook in reversed(self.hooks):
            hook.close()
        self.phase.close()
        self.loaders.close()

    def _is_validation_due(self) -> bool:
        """Whether --val-every asks for a validation that has not been done yet."""
        every = self.options.val_every
        progress = self.progress
        return every is not None and progress.step % every == 0 and progress.validated_step != progress.step

    def _should_stop_early(self) -> bool:
        return self.progress.should_stop_early(self.options.patience)

    def _require_monitored_score(self, val: Mapping[str, float]) -> None:
        """Without that score, no epoch would ever be chosen as the best."""
        name = self.recipe.monitor
        if name not in (None, "loss", *val) and self.phase.is_last:
            problem = f"The recipe monitors {name!r}, but its scores are {', '.join(sorted(val))}."
            raise StopWithError(UsageError(problem))

    def _update_outdated_scores(self) -> None:
        progress = self.progress
        if not progress.has_outdated_scores:
            return
        if progress.best_epoch is not None or progress.test is not None:
            with self.weights.using_best():
                progress.val |= self.validate(with_probe=False)
        progress.test = None
        progress.has_outdated_scores = False

    def _add_results(self, outcome: Outcome) -> None:
        """Give the outcome its scores and pictures. A job that was told to stop, or has failed, skips what is slow."""
        outcome.val = self.progress.val
        try:
            if outcome.status == "done":
                with self.weights.using_best():
                    outcome.pictures = self.evaluator.pictures(self.options, self.phase.step)
            elif outcome.status == "paused":
                with self.weights.using_validated():
                    outcome.val = self.validate(with_probe=True)
                    outcome.pictures = self.evaluator.pictures(self.options, self.phase.step)
        except StopWithError as stop:
            outcome.error = stop.error
        except Pause:
            pass

    def _log_row(self, val: Scores, *, ends_period: bool) -> None:
        for hook in self.hooks:
            hook.on_row(self, val, ends_period=ends_period)
        self.progress.count_row()

    def _after_evaluation_batch(self) -> None:
        self._all_reduce_with_votes({})
        for hook in self.hooks:
            hook.after_evaluation_batch(self)

    def _all_reduce_with_votes(self, scalars: Sums) -> Scores:
        """Sum `scalars` over the ranks. The same all-reduce carries the votes on whether to save, stop or check."""
        self._heartbeat()
        votes = {name: vote for hook in self.hooks for name, vote in hook.votes().items()}
        totals = self.distributed.all_reduce_scalars(scalars, votes)
        counted = {name: totals.pop(name) for name in votes}
        for hook in self.hooks:
            hook.count_votes(counted)
        return totals

    def _apply_savings(self) -> None:
        """Each phase has optimizers of its own, and may train other layers."""
        self.recipe._modes.train()
        self.savings.apply({}, self.phase.updates())
        for remark in self.savings.flags_without_effect(self.phase.step.updates):
            self.warn("recipe", remark)

    def _report_retry(self, text: str, changes: Changes) -> None:
        for hook in self.hooks if changes else ():
            hook.on_new_options(changes)
        self.warn_once("out-of-memory", text, place=changes)

    def _heartbeat(self) -> None:
        for hook in self.hooks:
            hook.heartbeat()
