"""Deciding how each batch is run, so that the result is the one that a single large GPU would compute.

A function that treats each sample alone runs on this rank's samples, in the plain step. Any other runs on the whole
global batch on every rank, and only its calls of separable modules are split.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch.nn.modules.batchnorm import _BatchNorm

from ...batching.batch import Batch, MicroBatch
from ...distributed.context import DistributedContext
from ...recipe import Recipe
from ...state.buffers import BufferPlace, SavedBuffers, buffer_places, small_buffer_places
from ...state.snapshot import Snapshot
from ..calibration import Trial
from ..dry_run import DryRunner, RecipeCall
from ..global_batch import GlobalBatch
from ..label_means import GlobalLabelCounts
from ..micro_batch import MicroBatchContext
from ..terms import Sums
from .cues import CHANGED_BUFFER, IRREGULAR_LABELS, UNEVEN_LABELS, Cues
from .planner import Key, Planner
from .separability import Plan

if TYPE_CHECKING:
    from .whole_batch import WholeBatchRunner

T = TypeVar("T")

ALL_SPLIT = "all of the work, since the loss treats each sample alone"


class PlanChanged(Exception):
    """A cue has shown that this batch was split in the wrong way. No weight has changed, and the step starts again."""


class Splitter:
    """All ranks must call each method together. Without a `planner`, every function is taken to be separable."""

    def __init__(
        self, context: MicroBatchContext, distributed: DistributedContext, runner: DryRunner | None, cleanup: ExitStack
    ) -> None:
        """`runner` is that of the calibration. Without one, there can be no planner."""
        self.context = context
        self.distributed = distributed
        self.planner: Planner | None = None
        self.cleanup = cleanup
        self.label_counts = GlobalLabelCounts(distributed)
        self.description = ""  # One line on what is split.
        self.on_late_coupling: Callable[[RecipeCall], None] = lambda _call: None  # For one that only a guard has found.
        self.is_check_due = False  # The guards set this, to have the next step examined without a cue.
        self.watches_evaluation = False  # For batches that are split more finely than training's, whose cues may miss.
        self.check_seconds = 0.0
        self.has_checked_step = False  # Whether all of the latest step was examined.

        self._cues: dict[Key, Cues] = defaultdict(partial(Cues, context.rng_mode))
        self._runner = runner
        self._trials: list[Trial] = []  # Those that the planner has yet to see.
        self._buffer_places: dict[str, BufferPlace] = {}
        self._statistics = buffer_places(context.model).keys() - buffer_places(context.model, without=(_BatchNorm,))
        self._buffers: SavedBuffers | None = None  # As they were when this step began.
        self._whole_batch: WholeBatchRunner | None = None
        self._installed = ExitStack()  # What the runner of whole batches does to the model's layers.
        self._batch: GlobalBatch | None = None
        self._key: Key | None = None  # That of the function which is running in the plain way, under a plan.
        self._plan = Plan()
        self._steady_state: Snapshot | None = None  # As it was when this batch began.
        self._has_run = False  # Whether some micro-batch of this batch has run.

    def start_planning(self) -> None:
        """Batches are split from now on. One process may begin with that late, when it has run out of memory."""
        if self._runner and not self.planner:
            self.planner = Planner(self._runner, self.distributed, self.context)
            self._buffer_places = small_buffer_places(self.context.model)
            self.examine([])

    def examine(self, trials: Iterable[Trial], recipe: Recipe | None = None) -> None:
        """Have these looked at before any batch is split. `recipe` takes the place of the one that was calibrated."""
        self._trials += trials
        if self._runner and recipe:
            self._runner = self._runner.renewed(recipe=recipe)
        if self._runner and self.planner and self._trials:
            self.planner.runner = self._runner
            self.planner.examine_trials(self._trials)
            self._trials = []

    def forget_attempt(self) -> None:
        """The ranks have dropped a batch at different points, so they forget what any of them has learnt from it."""
        self._cues.clear()
        self._batch = None
        self._whole_batch = None
        self._installed.close()

    @contextmanager
    def training(self, function: Callable[..., Any], batch: Batch) -> Iterator[Batch]:
        """Yield the micro-batches to take a step on: this rank's own, or a single one with the whole global batch."""
        with self._arranged(function, batch, training=True) as micro_batches:
            self._buffers = SavedBuffers(self._buffer_places) if self._key else None
            yield micro_batches

    def evaluate(self, function: Callable[..., Any], batch: Batch, run: Callable[[Batch], T]) -> T:
        """Return `run(micro_batches)`, which calls `function` on each of them. It may have to run more than once."""
        while True:
            with self._arranged(function, batch, training=False) as micro_batches:
                if self.label_counts.must_look_ahead(micro_batches):
                    with self.label_counts.looking_ahead():
                        run([each.with_copied_data() for each in micro_batches])
                result = run(micro_batches)
                may_count_labels = self._plan.label_means and self._plan.counts_labels is not False
                if not self._key or not (may_count_labels or self.watches_evaluation):
                    return result
                sums = self.distributed.all_reduce_sum(self._cues[self._key].sums, "cues")
                if not self._changes_plan({name: float(value) for name, value in sums.items()}):
                    return result

    def needs_global_batches(self) -> bool:
        has_global_plan = self.planner and any(plan.is_global for plan in self.planner.plans.values())
        return bool(has_global_plan) or (self.context.augment_mixes_samples and self.planner is not None)

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        planner = self.planner
        self.planner = None
        try:
            yield
        finally:
            self.planner = planner

    def sums_as_means(self, terms: Sums, micro_batch: MicroBatch) -> Sums:
        """The loop weighs a micro-batch's scalar by its share of the samples. For a sum, this undoes that."""
        if not self._key or not self._plan.sums:
            return terms
        factor = micro_batch.global_batch_size / len(micro_batch.keys)
        return {name: value * factor if name in self._plan.sums else value for name, value in terms.items()}

    def cues(self) -> Sums:
        """Return numbers to sum over the ranks before the weights change. Give the sums to `follow_cues`."""
        if not self._key or not self.planner or not self._buffers:
            return {}
        cues = self._cues[self._key]
        has_changed = self._buffers.any_changed(self._statistics, self.planner.steady_states[self._key].tensor_ids())
        if has_changed is not None:
            cues.note(CHANGED_BUFFER, has_changed)
        return cues.sums

    def follow_cues(self, totals: dict[str, float]) -> None:
        """Take the cues out of a step's totals. Raises `PlanChanged` if the step has to be taken in another way."""
        if self._key and self._changes_plan(totals):
            raise PlanChanged

    @contextmanager
    def _arranged(self, function: Callable[..., Any], batch: Batch, *, training: bool) -> Iterator[Batch]:
        if not self._batch or self._batch.own is not batch:
            self._batch = GlobalBatch(batch, self.context, self.distributed, training=training)
        key = (id(function), training)
        is_split = self.distributed.world_size > 1 or len(batch) > 1
        plan = self.planner.plan_for(key) if self.planner and is_split else None
        if training and not is_split:
            self.has_checked_step = True
        with self.distributed.alone():
            if plan is None:
                yield self._batch.pieces()
            elif plan.is_global or (plan.needs_two_samples and self._batch.has_single_samples()):
                with self._runner_of_whole_batches().running(key, plan, batch):
                    yield self._batch.whole()
                self._after_whole_batch(key)
            else:
                with self._running_plainly(key, plan):
                    yield self._batch.pieces()
                if training and not self._whole_batch:
                    self.description = ALL_SPLIT

    @contextmanager
    def _running_plainly(self, key: Key, plan: Plan) -> Iterator[None]:
        assert self.planner
        self._key = key
        self._plan = plan
        self._has_run = False
        self._cues[key].sums = {}
        self._steady_state = self.planner.steady_states[key].snapshot()
        self.label_counts.begin_batch(plan.label_means if plan.counts_labels else None)
        self.context.around_forward = self._around_plain_forward
        try:
            yield
        finally:
            self._key = None
            self._steady_state = None
            self.label_counts.begin_batch(None)
            self.context.around_forward = nullcontext

    @contextmanager
    def _around_plain_forward(self, micro_batch: MicroBatch) -> Iterator[None]:
        assert self._key
        if self._has_run and self._steady_state:
            self._steady_state.restore()
        self._has_run = True

        cues = self._cues[self._key]
        _, training = self._key
        means = self.label_counts.means_of(micro_batch)
        in_evaluation = cues.counting_calls if self.watches_evaluation else nullcontext
        with cues.watching_path() if training else in_evaluation(), means.watching(compiled=self._compiles_means()):
            yield
        if self._plan.counts_labels is None:
            cues.note_label_counts(means.counts, micro_batch)
        elif not self.label_counts.end_micro_batch(means, micro_batch):
            cues.note(IRREGULAR_LABELS)

    def _compiles_means(self) -> bool:
        return self.distributed.compiles and bool(self._plan.counts_labels)

    def _changes_plan(self, totals: dict[str, float]) -> bool:
        key = self._key
        assert key
        assert self.planner
        assert self._batch
        _, training = key
        found = self._cues[key].take_from(totals, self._batch.own[0].global_batch_size)
        is_check = self.is_check_due and training
        if not found and not is_check and math.isfinite(totals.get("loss", 0)):
            return False

        started = time.perf_counter()
        has_cue = bool(found) or not is_check
        if IRREGULAR_LABELS in found:
            has_changed = self.planner.make_global(key)
        else:
            has_changed = self.planner.examine_batch(key, self._batch.own, self.context.counters, self._undo_forward)
            if UNEVEN_LABELS in found and not has_changed:  # No two neighbours have shown it, so nothing is proven.
                has_changed = self.planner.make_global(key)
        self.has_checked_step = training
        if is_check:
            self.check_seconds += time.perf_counter() - started
        if not has_changed:
            return False

        plan = self.planner.plans[key]
        if not has_cue or (plan.has_logs and plan.has_state):  # A log that is now read has only this rank's entries.
            self.on_late_coupling(self.planner.calls[key])
        self._undo_forward()
        self._batch.load_again()  # The function may have changed its data.
        del self._cues[key]
        return True

    def _undo_forward(self) -> None:
        assert self._key
        _, training = self._key
        if training and self._buffers:
            self._buffers.restore()
        if self._steady_state:
            self._steady_state.restore()

    def _runner_of_whole_batches(self) -> "WholeBatchRunner":
        if not self._whole_batch:
            from .whole_batch import WholeBatchRunner  # It uses private parts of torch.

            assert self.planner
            self._whole_batch = WholeBatchRunner(self.planner.runner.recipe, self.context, self.distributed)
            self.cleanup.enter_context(self._installed).enter_context(self._whole_batch.installed())
        if self.is_check_due:
            self._whole_batch.calls.probe_again()
        return self._whole_batch

    def _after_whole_batch(self, key: Key) -> None:
        assert self._whole_batch
        assert self.planner
        calls = self._whole_batch.calls
        self.description = self._whole_batch.description or self.description
        self.has_checked_step = self.is_check_due or self.context.counters["step"] == 0
        if self.is_check_due:
            self.check_seconds += calls.probe_seconds
        calls.probe_seconds = 0.0
        if calls.late_obstacles:
            calls.late_obstacles.clear()
            self.on_late_coupling(self.planner.calls[key])
