"""The guards: a hook that checks a run now and then while it trains, and reports what was found before."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from anyrank.trainers import RunError
from anyrank.trainers.batching.batch import Batch
from anyrank.trainers.batching.rng import make_key
from anyrank.trainers.errors import StopWithError
from anyrank.trainers.hooks import Hook, Outcome
from anyrank.trainers.invariance.dry_run import RecipeCall, recipe_calls
from anyrank.trainers.invariance.splitting.planner import key_of
from anyrank.trainers.locations import definition_location
from anyrank.trainers.progress import Scores
from anyrank.trainers.trainer import Trainer

from ..findings import Finding
from ..probe.split_probe import SplitProbe
from ..replicas import differing_tensors, model_checksums, replicas_differ
from ..rules.rule import NOW_GLOBAL

# The guards run whenever they have used less than their time budget. That grows by a share of the job's time, and by
# a fixed amount whenever the number of steps doubles. So they run often at first, and then rarely.
BUDGET_SHARE = 0.005
BUDGET_SECONDS_PER_DOUBLING = 0.025
UNSPLIT_FACTOR = 0.2  # If no batch is split, only the loading is checked, and that gets less of the fixed amount.

DUE_VOTE = "/guards"
MIN_CHECKED_SAMPLES = 4


class Guards(Hook):
    """Every rank learns of every finding. While `should_wait()` is true, only a job's last step is checked."""

    def __init__(
        self, probe: SplitProbe, found_before: Sequence[Finding], should_wait: Callable[[], bool] = lambda: False
    ) -> None:
        self.probe = probe
        self.found_before = found_before
        self.should_wait = should_wait
        self.has_findings = False  # In this job.
        self.seconds = 0.0
        self._checks = 0
        self._pending: list[Finding] = []  # Found by this rank, and not yet told to the others.
        self._reported: set[object] = set()
        self._exact_until = 0  # Every step up to this one is known to have been split rightly.
        self._global_calls: list[int] = []  # Of `recipe_calls`, those that only a guard has shown to need that.

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.options = trainer.options
        self.distributed = trainer.distributed
        self.progress = trainer.progress
        self._started_at = time.perf_counter()
        self._first_step = self.progress.step
        self._agreed_step = self.progress.step  # After this step, the ranks were last seen to have the same model.
        self._is_due = self.options.guards

        self.splitter = trainer.splitter
        self.splitter.on_late_coupling = self._on_late_coupling
        for call in self._calls_by_number(self._global_calls):
            if self.splitter.planner:
                self.splitter.planner.make_global(key_of(call))
        for finding in self.found_before:
            self._report(finding, during_training=False)

    def votes(self) -> dict[str, float]:
        """Clocks differ between the ranks, so the main rank's decides. Any rank that has a finding may also vote."""
        steps = self.progress.step + 1 - self._first_step
        budget = BUDGET_SHARE * (time.perf_counter() - self._started_at)
        factor = 1 if self.splitter.planner or self.options.shards else UNSPLIT_FACTOR
        budget += factor * BUDGET_SECONDS_PER_DOUBLING * math.log2(1 + steps)
        has_time = self.options.guards and self.distributed.is_main and self.seconds < budget
        return {DUE_VOTE: float(has_time or bool(self._pending))}

    def count_votes(self, totals: Mapping[str, float]) -> None:
        self._is_due = totals[DUE_VOTE] > 0

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        is_due = self._is_due and not self.should_wait()
        if is_due or (self.options.guards and trainer.is_last_step()):
            if self.options.checks_batches and self.probe.can_run_during_training:
                self._check_batch(batch)
                self.splitter.is_check_due = True  # It examines this step's samples before the weights change.
            self._compare_replicas()
        if self.options.strict and self.has_findings:
            raise StopWithError(self._strict_error())

    def after_step(self, trainer: Trainer, totals: Scores, samples: int) -> None:
        splitter = self.splitter
        if splitter.has_checked_step and self._exact_until == self.progress.step - 1:
            self._exact_until = self.progress.step
        self.seconds += splitter.check_seconds
        splitter.check_seconds = 0.0
        splitter.is_check_due = False
        splitter.has_checked_step = False

    def state_dict(self) -> dict[str, Any]:
        return {"global_calls": self._global_calls} if self._global_calls else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._global_calls = list(state["global_calls"])

    def before_save(self, trainer: Trainer) -> None:
        self._compare_replicas()

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        if self.options.strict and self.has_findings:
            outcome.error = outcome.error or self._strict_error()

    def summary(self) -> dict[str, Any]:
        return {"guard_seconds": round(self.seconds, 2)}

    def _strict_error(self) -> RunError:
        return RunError(
            f"--strict stopped the run after step {self.progress.step}, with a checkpoint. Mend what the warning above "
            "names, or resume with --no-strict."
        )

    def _compare_replicas(self) -> None:
        """Compare the ranks' models, and report that together with whatever else any rank has found."""
        started = time.perf_counter()
        has_replicas = self.options.guards and self.distributed.world_size > 1
        checksums = model_checksums(self.trainer.model) if has_replicas else {}
        gathered = self.distributed.all_gather_object((checksums, self._pending))
        self._pending = []

        for _, findings in gathered:
            for finding in findings:
                self._report(finding, during_training=True)
        names = differing_tensors([rank_checksums for rank_checksums, _ in gathered])
        new_names = [name for name in names if name not in self._reported]
        if new_names:
            self._reported.update(new_names)
            finding = replicas_differ(
                self.trainer.model,
                new_names,
                self.progress.step,
                self._agreed_step,
            )
            if self.splitter.planner and self._switch_to_global_batches():
                finding = finding._replace(fix=NOW_GLOBAL.format(first=self._agreed_step + 1, last=self.progress.step))
            self._show(finding, new_names[0], during_training=True)
        self._agreed_step = self.progress.step
        self.seconds += time.perf_counter() - started

    def _switch_to_global_batches(self) -> bool:
        """The forward pass has changed the model by each rank's own samples. Returns False if it no longer can."""
        planner = self.splitter.planner
        assert planner
        calls = [call for call in recipe_calls(self.trainer.recipe) if call.training]
        changed = [call for call in calls if planner.make_global(key_of(call))]
        for call in changed:
            self._remember(call)
        if changed:
            state_dict = self.trainer.model.state_dict()
            self.distributed.broadcast_tensors([value for value in state_dict.values() if isinstance(value, Tensor)])
        return bool(changed)

    def _on_late_coupling(self, call: RecipeCall) -> None:
        """All ranks learn of this together. From here on, the run is exact."""
        self._remember(call)
        step = self.progress.step
        if call.training and self._exact_until < step:
            affected = f"Steps {self._exact_until + 1} to {step}"
        elif not call.training and self.progress.validated_step:
            affected = f"The validation scores up to step {step}"
        else:
            return
        finding = Finding.of("late-coupling", definition_location(call.function), step=step + 1, affected=affected)
        self._report(finding, during_training=True)

    def _remember(self, call: RecipeCall) -> None:
        """A resumed run would not see this coupling either, until a guard came upon it again."""
        keys = list(map(key_of, recipe_calls(self.trainer.recipe)))
        if key_of(call) in keys:
            self._global_calls = sorted({*self._global_calls, keys.index(key_of(call))})

    def _calls_by_number(self, numbers: Sequence[int]) -> list[RecipeCall]:
        return [call for number, call in enumerate(recipe_calls(self.trainer.recipe)) if number in numbers]

    def _report(self, finding: Finding, *, during_training: bool) -> None:
        """Show a finding that all ranks know of, unless one of its kind was already shown for the same line."""
        key = (finding.kind, finding.location)
        if key not in self._reported:
            self._reported.add(key)
            self._show(finding, finding.location, during_training=during_training)

    def _show(self, finding: Finding, place: object, *, during_training: bool) -> None:
        self.has_findings = True
        if during_training:
            self.trainer.warn_once(finding.id, str(finding), place)
        else:  # Each job finds these again, for as long as the recipe has them.
            self.trainer.warn(finding.id, str(finding))

    def _check_batch(self, batch: Batch) -> None:
        started = time.perf_counter()
        self._checks += 1
        step = self.progress.step + 1
        phase = self.trainer.phase.spec
        calls = recipe_calls(self.trainer.recipe)
        calls = [call for call in calls if call.phase is None or call.phase.name == phase.name]
        micro_batch = batch[self._checks % len(batch)]
        checked = [(call, micro_batch.indices.tolist()) for call in calls if call.training]

        # Every fourth time, one of the functions that validate gets some samples too.
        evaluation_calls = [call for call in calls if not call.training]
        if evaluation_calls and self._checks % 4 == 0:
            checked.append((evaluation_calls[self._checks // 4 % len(evaluation_calls)], []))

        for call, indices in checked:
            samples = self._choose_samples(call, indices, count=len(micro_batch.indices))
            counters = self.trainer.context.counters
            planner = self.splitter.planner
            if planner and not call.training and planner.examine_samples(key_of(call), samples, step, counters):
                self._on_late_coupling(call)
            with self.distributed.alone():
                findings = self.probe.during_training(call, samples, seed=step, counters=counters)
            for finding in findings:
                self._pending.append(finding._replace(problem=f"{finding.problem} This was first seen at step {step}."))
        self.seconds += time.perf_counter() - started

    def _choose_samples(self, call: RecipeCall, indices: Sequence[int], count: int) -> list[int]:
        """Return an even number of indices, whose forward pass needs about as much memory as one of `count` samples.

        They begin with `indices`, and are filled up with others from the same dataset.
        """
        if self.options.shards:
            count *= 2  # The check runs one half at a time.
        if self.distributed.autocast_dtype:
            count //= 2  # The check runs in full precision.
        is_short_of_memory = self.options.accumulate > 1 or self.options.recompute
        count = max(count - count % 2, 2 if is_short_of_memory else MIN_CHECKED_SAMPLES)
        keys = [make_key(self.progress.step, self.distributed.rank, number) for number in range(count)]
        others = [key % len(call.dataset) for key in keys]
        return [*indices, *others][:count]
