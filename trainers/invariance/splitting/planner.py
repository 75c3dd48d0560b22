"""Keeping a plan for each of a recipe's functions, on which all ranks agree."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

from ...batching.batch import Batch, MicroBatchDataset
from ...distributed.context import DistributedContext
from ...out_of_memory import ignoring_out_of_memory
from ...recipe import Counters
from ...state.scopes import recipe_scopes
from ...state.snapshot import Snapshot
from ..calibration import Trial
from ..dry_run import DryRunner, NeedsActivations, RecipeCall
from ..micro_batch import MicroBatchContext
from .effects import SteadyState
from .separability import Examination, Plan

Key = tuple[int, bool]  # The identity of a function, and whether it is called in training.

SAMPLES = 4
UNEXAMINED = Plan(is_global=True, has_state=True)  # This is right for any function.
BATCHES = 3  # So many are tried on a function's usual path. Perhaps only some texts are padded.


def key_of(call: RecipeCall) -> Key:
    return id(call.function), call.training


class Planner:
    """`runner` is that of the calibration. With `distributed`, every method but `plan_for` is a collective."""

    def __init__(
        self, runner: DryRunner, distributed: DistributedContext | None = None, context: MicroBatchContext | None = None
    ) -> None:
        self.runner = runner
        self.context = context  # That of training.
        self.distributed = distributed
        self.plans: dict[Key, Plan] = {}
        self.calls: dict[Key, RecipeCall] = {}
        self.steady_states: dict[Key, SteadyState] = defaultdict(SteadyState)

    def plan_for(self, key: Key) -> Plan | None:
        """Validation has few cues of its own, so it also goes by what training has shown of the same function."""
        function, _ = key
        training_plan = self.plans.get((function, True))
        if training_plan and (training_plan.is_global or key not in self.plans):
            self.calls.setdefault(key, self.calls[function, True]._replace(training=False))
            self.plans[key] = training_plan
        return self.plans.get(key)

    def examine_trials(self, trials: Iterable[Trial]) -> None:
        """Before training, look at each path that the calibration has seen, with its gradients."""
        trials_by_key = defaultdict(list)
        for trial in trials:
            trials_by_key[key_of(trial.call)].append(trial)
        runner = self._make_runner()
        with self._isolated(runner):
            for key, own_trials in trials_by_key.items():
                self.calls[key] = own_trials[0].call
                self.plans[key] = self._settle(runner, own_trials)
        for key in trials_by_key:
            self._agree(key, self.plans.pop(key), Plan())

    def examine_batch(self, key: Key, batch: Batch, counters: Counters, undo_forward: Callable[[], None]) -> bool:
        """Look at a batch that has just run, from the state that it began in. Returns whether the plan has changed."""
        source = batch[0].source
        with ExitStack() as stack:
            stack.callback(Snapshot(recipe_scopes(self.runner.recipe), during=stack).restore)
            undo_forward()
            plan = self._examine(key, list(_windows(batch)), counters, source)
        return self._agree(key, plan, self.plans[key])

    def examine_samples(self, key: Key, indices: Sequence[int], seed: int, counters: Counters) -> bool:
        """Look at an even number of the dataset's samples. Returns whether the plan has changed."""
        plan = self.plan_for(key)
        if plan is None or plan.is_global:
            return False
        return self._agree(key, self._examine(key, [(indices, seed)], counters, None), plan)

    def make_global(self, key: Key) -> bool:
        was_global = self.plans[key].is_global
        self.plans[key] = self.plans[key]._replace(is_global=True, has_state=True)
        return not was_global

    def _settle(self, runner: DryRunner, trials: Sequence[Trial]) -> Plan:
        """A plan that was revised for one trial must still be right for those before it."""
        first = trials[0]
        batches = [(trial, 0) for trial in trials] + [(first, number) for number in range(1, BATCHES)]
        plan = Plan()
        for _ in range(3):
            is_settled = True
            for position, ((call, counters, seed), number) in enumerate(batches):
                runner.context.counters = counters
                runner.use_samples(_far_apart(len(call.dataset), number), seed, may_backward=True)
                revised = self._revise(runner, call, plan, is_thorough=number == 0) or UNEXAMINED
                is_settled &= position == 0 or (revised.sums, revised.counts_labels) == (plan.sums, plan.counts_labels)
                plan = revised
            if is_settled or plan.is_global:
                return plan
        return plan._replace(is_global=True)

    def _examine(
        self,
        key: Key,
        windows: Sequence[tuple[Sequence[int], int]],
        counters: Counters,
        source: MicroBatchDataset | None,
    ) -> Plan:
        """Only the forward pass runs. DDP would take a backward pass for a part of the step."""
        plan = self.plans[key]
        runner = self._make_runner()
        runner.context.counters = counters
        runner.source = source
        with self._isolated(runner):
            for indices, seed in windows:
                runner.use_samples(indices, seed)
                revised = self._revise(runner, self.calls[key], plan, is_thorough=False) or plan
                # A term that was a mean in earlier steps may be one again, and no cue would then show it.
                plan = revised if revised.sums == plan.sums else plan._replace(is_global=True)
                if plan.is_global:
                    break
        return plan

    def _revise(self, runner: DryRunner, call: RecipeCall, plan: Plan, *, is_thorough: bool) -> Plan | None:
        """Return None if not even two of the runner's samples fit into memory."""
        while True:
            examination = Examination(runner, call, self.steady_states[key_of(call)])
            with suppress(NeedsActivations):
                with ignoring_out_of_memory():
                    return examination.revise(plan, is_thorough=is_thorough)
                if not runner.save_memory() and not runner.use_fewer_samples():
                    return None

    def _agree(self, key: Key, own: Plan, old: Plan) -> bool:
        plans = self.distributed.all_gather_object(own) if self.distributed else [own]
        ways = {(plan.sums, plan.counts_labels) for plan in plans} - {(old.sums, old.counts_labels)}
        sums, counts_labels = min(ways, key=str, default=(old.sums, old.counts_labels))
        new = self.plans[key] = Plan(
            sums=sums,
            label_means=max(plan.label_means for plan in plans),
            counts_labels=counts_labels,
            needs_two_samples=any(plan.needs_two_samples for plan in plans),
            is_global=len(ways) > 1 or any(plan.is_global for plan in plans),
            splits_calls=all(plan.splits_calls for plan in plans),
            has_state=any(plan.has_state for plan in plans),
            has_logs=any(plan.has_logs for plan in plans),
        )
        return (new.is_global, new.counts_labels) != (old.is_global, old.counts_labels)

    def _make_runner(self) -> DryRunner:
        runner = self.runner.renewed(rng_mode=self.runner.rng_mode.copy())
        runner.remembers_samples = True  # A dataset's own generator must not pass for a coupling.
        return runner

    def _isolated(self, runner: DryRunner) -> ExitStack:
        with ExitStack() as stack:
            if self.distributed:
                stack.enter_context(self.distributed.alone())
            if self.context:  # --recompute would replay the noise of training, and not that of the dry run.
                stack.enter_context(self.context.suspended())
            stack.enter_context(runner.isolated())
            return stack.pop_all()


def _far_apart(length: int, number: int) -> list[int]:
    """Return the indices of one of several batches. Samples that lie far apart have different labels."""
    stride = length // (SAMPLES + 1) + 1
    return [(sample * stride + number * (sample + 1)) % length for sample in range(SAMPLES)]


def _windows(batch: Batch) -> Iterator[tuple[list[int], int]]:
    """Yield the samples of each of this rank's micro-batches with its seed, and those around its border with the next.

    So any two neighbouring halves in the global batch meet on some rank.
    """
    for micro_batch in batch:
        assert micro_batch.whole is not None
        indices = micro_batch.whole[0].tolist()
        size = len(micro_batch.indices)
        half = 1 if size == 1 else max(2, (size + 1) // 2)
        for start in (micro_batch.offset, micro_batch.offset + size - half):
            yield [indices[(start + number) % len(indices)] for number in range(2 * half)], micro_batch.seed
