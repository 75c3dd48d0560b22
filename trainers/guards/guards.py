"""When the guards run, and what becomes of their findings."""

import math
import time
from collections.abc import Mapping, Sequence

from ..batching.loader import Batch
from ..batching.rng import make_key
from ..checkpoint.progress import Progress
from ..distributed.context import DistributedContext
from ..dry_run.runner import RecipeCall, recipe_calls
from ..findings import Finding
from ..invariance.micro_batch import MicroBatchContext
from ..metrics.logger import MetricsLogger
from ..options import Options
from ..recipe import Recipe, all_phases
from .replicas import differing_tensors, model_checksums, replicas_differ
from .split_check import SplitCheck

# The guards run whenever they have used less than their time budget. That grows by a share of the job's time, and by
# a fixed amount whenever the number of steps doubles. So they run often at first, and then rarely.
BUDGET_SHARE = 0.005
BUDGET_SECONDS_PER_DOUBLING = 0.1

DUE_VOTE = "/guards"
MIN_CHECKED_SAMPLES = 4


class Guards:
    """All ranks must call `before_step` and `compare_replicas` together. Every rank learns of every finding."""

    def __init__(
        self,
        recipe: Recipe,
        context: MicroBatchContext,
        options: Options,
        distributed: DistributedContext,
        progress: Progress,
        logger: MetricsLogger,
    ) -> None:
        self.recipe = recipe
        self.context = context
        self.options = options
        self.distributed = distributed
        self.progress = progress
        self.logger = logger
        self.split_check = SplitCheck(recipe, context, distributed)
        self.findings: list[str] = []  # This job's, as they were shown.
        self.seconds = 0.0

        self._started_at = time.perf_counter()
        self._first_step = progress.step
        self._agreed_step = progress.step  # After this step, the ranks were last seen to have the same model.
        self._is_due = options.guards
        self._checks = 0
        self._pending: list[Finding] = []  # Found by this rank, and not yet told to the others.
        self._reported: set[object] = set()

    def votes(self) -> dict[str, float]:
        """Clocks differ between the ranks, so the main rank's decides. Any rank that has a finding may also vote."""
        steps = self.progress.step + 1 - self._first_step
        budget = BUDGET_SHARE * (time.perf_counter() - self._started_at)
        budget += BUDGET_SECONDS_PER_DOUBLING * math.log2(1 + steps)
        has_time = self.options.guards and self.distributed.is_main and self.seconds < budget
        return {DUE_VOTE: float(has_time or bool(self._pending))}

    def count_votes(self, totals: Mapping[str, float]) -> None:
        self._is_due = totals[DUE_VOTE] > 0

    def note(self, finding: Finding) -> None:
        """Take a finding that only this rank knows of. It is reported before the next step."""
        self._pending.append(finding)

    def before_step(self, batch: Batch, *, is_last_step: bool) -> None:
        if not self._is_due and not (is_last_step and self.options.guards):
            return
        started = time.perf_counter()
        if self.options.checks_batches and self.split_check.is_possible:
            self._check_batch(batch)
        self.seconds += time.perf_counter() - started
        self.compare_replicas()

    def compare_replicas(self) -> None:
        """Compare the ranks' models, and report that together with whatever else any rank has found."""
        started = time.perf_counter()
        has_replicas = self.options.guards and self.distributed.world_size > 1
        checksums = model_checksums(self.recipe.model) if has_replicas else {}
        gathered = self.distributed.all_gather_object((checksums, self._pending))
        self._pending = []

        for _, findings in gathered:
            for finding in findings:
                self.report(finding, during_training=True)
        names = differing_tensors([rank_checksums for rank_checksums, _ in gathered])
        new_names = [name for name in names if name not in self._reported]
        if new_names:
            self._reported.update(new_names)
            finding = replicas_differ(
                self.recipe.model,
                new_names,
                self.progress.step,
                self._agreed_step,
                is_sharded=bool(self.options.shards),
            )
            self._show(new_names[0], finding, during_training=True)
        self._agreed_step = self.progress.step
        self.seconds += time.perf_counter() - started

    def report(self, finding: Finding, *, during_training: bool) -> None:
        """Show a finding that all ranks know of, unless one of its kind was already shown for the same line."""
        key = f"{finding.kind} at {finding.location}"
        if key not in self._reported:
            self._reported.add(key)
            self._show(key, finding, during_training=during_training)

    def _show(self, key: str, finding: Finding, *, during_training: bool) -> None:
        text = str(finding)
        if during_training:  # A resumed run may never meet it again, so the checkpoint keeps it.
            text = self.progress.findings.setdefault(key, text)
        self.findings.append(text)
        self.logger.warn(text, finding.kind)

    def _check_batch(self, batch: Batch) -> None:
        self._checks += 1
        step = self.progress.step + 1
        phase = all_phases(self.recipe)[self.progress.phase]
        calls = [call for call in recipe_calls(self.recipe) if call.phase is None or call.phase.name == phase.name]
        micro_batch = batch[self._checks % len(batch)]
        checked = [(call, micro_batch.indices.tolist()) for call in calls if call.training]

        # Every fourth time, one of the functions that validate gets some samples too.
        evaluation_calls = [call for call in calls if not call.training]
        if evaluation_calls and self._checks % 4 == 0:
            checked.append((evaluation_calls[self._checks // 4 % len(evaluation_calls)], []))

        for call, indices in checked:
            samples = self._choose_samples(call, indices, count=len(micro_batch.indices))
            for finding in self.split_check.run(call, samples, seed=step, counters=self.context.counters):
                self.note(finding._replace(problem=f"{finding.problem} This was first seen at step {step}."))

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
