"""Does one of a recipe's functions treat each sample alone? A few samples show it, run whole and in two halves.

The answer is a `Plan`. It errs on the safe side: running on the global batch is slower, but always right.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...batching.nested import tensors_in
from ...batching.rng import fork_global_rngs, generator_checksums, seed_global_rngs
from ...errors import RunError, UnrepeatableResult
from ...locations import definition_location
from ...out_of_memory import is_out_of_memory
from ...state.encoding import can_encode
from ...state.fingerprint import fingerprint
from ...state.scopes import GENERATORS
from ...state.snapshot import Variable
from ..dry_run import GRADIENT_PREFIX, DryRunner, RecipeCall
from ..label_means import LabelMeans
from ..terms import MEAN_PART, Sums, add_to
from .effects import Effects, SteadyState, rescales_its_weights
from .rounding import PrecisionWatch, is_close
from .tracing import TensorTrace

SEEDS_FOR_COLLATE = 48  # It may mix samples only now and then.
# Around a split call, each rank has only its own part of a gradient. These functions would see that part.
LOOKING_AT_GRADIENTS = {Tensor.backward, torch.autograd.backward, Tensor.register_hook, Tensor.retain_grad}

Samples = tuple[int, ...]


class Plan(NamedTuple):
    """How a function is run. By default each rank runs it on its own samples, and its scalars are means."""

    sums: frozenset[str] = frozenset()  # The terms that are sums over the samples.
    label_means: int = 0  # How often it takes a mean over labels, as `F.cross_entropy` does.
    counts_labels: bool | None = None  # Whether those need the global count. None until some were uneven.
    needs_two_samples: bool = False  # Then a batch that leaves a rank with a single sample runs as a global one.
    is_global: bool = False  # Every rank runs it on the global batch.
    splits_calls: bool = True  # Whether the calls of modules are then split.
    has_state: bool = False  # Whether it keeps something of its samples, as a codebook or a queue does.
    has_logs: bool = False  # Whether it appends to a list of numbers that nothing has been seen to read.


class Observation(NamedTuple):
    sums: Sums
    label_counts: list[float]
    effects: Effects


class Examination:
    """Looks at one function on the samples of a `runner`, which must be isolated and have two equal halves."""

    def __init__(self, runner: DryRunner, call: RecipeCall, steady_state: SteadyState) -> None:
        self.runner = runner
        self.call = call
        self.steady_state = steady_state
        self.watch = PrecisionWatch()
        self.has_logs = False
        self.halves = [runner.first_half, runner.second_half]

    def revise(self, plan: Plan, *, is_thorough: bool) -> Plan:
        """Return `plan` if it is right for these samples, and otherwise one that is."""
        if not self.runner.snapshot.is_complete:  # Every trial would move its iterator on.
            return plan._replace(is_global=True, has_state=True)
        try:
            plan = self._revise(plan, is_thorough)
        except Exception as error:  # It may work only on a batch of the real size. If not, training will say more.
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            plan = plan._replace(is_global=True, has_state=True)
        finally:
            self.runner.snapshot.restore()
        looks_at_gradients = not LOOKING_AT_GRADIENTS.isdisjoint(self.watch.functions)
        return plan._replace(splits_calls=False) if looks_at_gradients else plan

    def _revise(self, plan: Plan, is_thorough: bool) -> Plan:
        whole = self._observe(self.runner.whole)
        if is_thorough and self.call.training:
            self._require_repeatable(whole)
        first, second = map(self._observe, self.halves)

        if self._keeps_state(whole, first, second):
            return plan._replace(is_global=True, has_state=True)
        plan = plan._replace(has_logs=plan.has_logs or self.has_logs)
        self.steady_state.include(whole.effects.steady_variables(first.effects, second.effects))
        draws_alike = whole.effects.draws_like(first.effects) and whole.effects.draws_like(second.effects)
        needs_all_ranks = len({each.effects.batch_norm_calls for each in (whole, first, second)}) > 1
        if not draws_alike or needs_all_ranks or (is_thorough and self._has_random_collate()):
            return plan._replace(is_global=True)

        plan = self._make_halves_add_up(plan, whole, [first, second])
        if is_thorough and not plan.is_global and not self._takes_single_samples(plan):
            plan = plan._replace(needs_two_samples=True)
        return plan

    def _make_halves_add_up(self, plan: Plan, whole: Observation, halves: list[Observation]) -> Plan:
        label_means = len(whole.label_counts)
        is_regular = all(len(half.label_counts) == label_means for half in halves)
        is_regular &= not plan.counts_labels or label_means == plan.label_means
        is_even = halves[0].label_counts == halves[1].label_counts
        if plan.counts_labels is None and not is_even:
            choices: list[bool | None] = [True, False]  # The code may have multiplied the mean by its count again.
        else:
            choices = [plan.counts_labels]

        different: set[str] = set()
        for counts_labels in choices:
            if counts_labels and not is_regular:
                continue
            new_plan = plan._replace(counts_labels=counts_labels, label_means=max(plan.label_means, label_means))
            pieces = self._observe_pieces(self.halves, new_plan) if counts_labels else halves
            different = self._differences(whole.sums, self._add_up(pieces, new_plan))
            if different and self.call.role in ("loss", "metrics"):
                names = {name for name in different if not name.startswith(GRADIENT_PREFIX)}
                names = {name for name in names if not MEAN_PART.fullmatch(name)}
                with_sums = new_plan._replace(sums=new_plan.sums | names)
                still_different = self._differences(whole.sums, self._add_up(pieces, with_sums))
                new_plan = new_plan._replace(sums=new_plan.sums | (names - still_different))
                different = self._differences(whole.sums, self._add_up(pieces, new_plan))
            different = self._beyond_rounding(different, new_plan)
            if not different:
                return new_plan
        # If the values add up and the gradients do not, a backward pass couples the samples. No call can show that.
        is_hidden = bool(different) and all(name.startswith(GRADIENT_PREFIX) for name in different)
        return plan._replace(is_global=True, splits_calls=plan.splits_calls and not is_hidden)

    def _beyond_rounding(self, names: set[str], plan: Plan) -> set[str]:
        """Another batch size means other kernels, whose rounding can flip a spike or an argmax.

        So a difference counts only if it also shows between batches of one size, or for both halves separately.
        """
        if not names:
            return names
        first, second = self.halves
        depends_on_others = self._compare([first + second, second + first], [first + first, second + second], plan)
        if names <= depends_on_others:
            return names
        depends_on_size = self._compare([first + first], [first, first], plan)
        depends_on_size &= self._compare([second + second], [second, second], plan)
        return names & (depends_on_others | depends_on_size)

    def _takes_single_samples(self, plan: Plan) -> bool:
        """`squeeze()` drops the batch axis of a single sample, for example."""
        sample = self.runner.whole[:1]
        try:
            return not self._compare([sample + sample], [sample, sample], plan)
        except Exception:
            return False

    def _keeps_state(self, whole: Observation, first: Observation, second: Observation) -> bool:
        """Whether the function leaves something that depends on its samples, and is saved or used again."""
        if self.call.training and rescales_its_weights(self.runner.model):
            return True
        variables = whole.effects.dependent_variables(first.effects, second.effects)
        if any(_is_saved(variable) for variable in variables):
            return True
        if not variables:
            return False

        # It may be a cache, which the next batch replaces. Then it makes no difference which batch came before.
        one, other = self.halves
        histories = [[one], [other], [one + other]]
        expected, *others = (self._observe(one, after=history) for history in histories)
        # Or it may be a log, which only grows. A callback might act on that, and would then need all ranks' entries.
        lengths = first.effects.lengths.items() if not self.runner.recipe.callbacks else ()
        logs = {variable for variable, length in lengths if expected.effects.lengths.get(variable, 0) > length}
        self.has_logs = not logs.isdisjoint(variables)
        for each in others:
            carried = set(expected.effects.differing_variables(each.effects)).intersection(variables) - logs
            if any(map(_is_plain_data, carried)) or self._differences(expected.sums, each.sums):
                return True
        return False

    def _has_random_collate(self) -> bool:
        """Whether another seed makes another batch of the same samples."""
        runner = self.runner
        collate = runner.collate(self.call)
        if collate is None:
            return False
        batches = set()
        with fork_global_rngs():
            for seed in range(SEEDS_FOR_COLLATE):
                samples = runner.samples(self.call, runner.whole)
                seed_global_rngs(seed)
                before = generator_checksums()
                batches.add(fingerprint(tensors_in(collate(samples))))
                if generator_checksums() == before or len(batches) > 1:
                    break
        return len(batches) > 1

    def _require_repeatable(self, whole: Observation) -> None:
        """A GPU's rounding differs from run to run, so only a large difference in a term counts."""
        again = self._observe(self.runner.whole).sums
        names = [name for name in whole.sums if name in again and not name.startswith(GRADIENT_PREFIX)]
        tolerance = 1000 * self.watch.tolerance
        if all(is_close(whole.sums[name], again[name], tolerance) for name in names if name.startswith("loss")):
            return
        traces = [TensorTrace(self.runner.dtype), TensorTrace(self.runner.dtype)]
        for trace in traces:
            self.runner.snapshot.restore()
            self.runner.run(self.call, self.runner.whole, reset=False, tracer=trace)
        location = traces[0].first_difference(traces[1]) or definition_location(self.call.function)
        raise UnrepeatableResult(location)

    def _compare(self, pieces: Sequence[Samples], other_pieces: Sequence[Samples], plan: Plan) -> set[str]:
        """Return the sums that differ between two ways to cut the same samples into equal pieces."""
        first, second = (self._add_up(self._observe_pieces(each, plan), plan) for each in (pieces, other_pieces))
        return self._differences(first, second)

    def _observe_pieces(self, pieces: Sequence[Samples], plan: Plan) -> list[Observation]:
        observations = list(map(self._observe, pieces))
        if not plan.counts_labels:
            return observations
        counts = zip(*(each.label_counts for each in observations), strict=True)
        divisors = [sum(each) / len(pieces) for each in counts]
        return [self._observe(piece, divisors=divisors) for piece in pieces]

    def _observe(self, samples: Samples, after: Sequence[Samples] = (), divisors: Sequence[float] = ()) -> Observation:
        runner = self.runner
        runner.snapshot.restore()
        for earlier in after:
            runner.run(self.call, earlier, reset=False)

        label_means = LabelMeans(lambda number, _count: divisors[number]) if divisors else LabelMeans()
        draws = runner.rng_mode.unkeyed_draws
        norms = runner.batch_norm.calls
        # With --compile, a model may hold compiled parts. They must not be compiled again for each of these batches.
        with label_means.watching(), torch.compiler.set_stance("force_eager"):
            sums = runner.run(self.call, samples, reset=False, backward=not after, tracer=self.watch)
        effects = Effects.since(runner.snapshot, runner.rng_mode.unkeyed_draws - draws, runner.batch_norm.calls - norms)
        return Observation(sums, [float(count) for count in label_means.counts], effects)

    def _add_up(self, pieces: Sequence[Observation], plan: Plan) -> Sums:
        """A scalar has been counted once for each sample. So a sum needs the factor that makes it a mean."""
        totals: Sums = {}
        for piece in pieces:
            add_to(totals, piece.sums)
        for name in totals:
            term = "loss" if name.startswith(GRADIENT_PREFIX) else name
            if term in plan.sums:
                totals[name] = totals[name] * len(pieces)
        return totals

    def _differences(self, expected: Sums, actual: Sums) -> set[str]:
        """A term that is missing counts as zero."""
        gradients = [value.norm() for name, value in expected.items() if name.startswith(GRADIENT_PREFIX)]
        largest_gradient = float(torch.stack(gradients).nan_to_num(0, 0, 0).max()) if gradients else 0.0
        different = set()
        for name, value in (expected | actual).items():
            one, other = (sums.get(name, torch.zeros_like(value)) for sums in (expected, actual))
            if name.startswith(GRADIENT_PREFIX):
                # One ReLU that rounding tips over moves a gradient far more than a loss, and some are all rounding.
                is_same = is_close(one, other, min(1000 * self.watch.tolerance, 0.1), 1e-4 + 1e-2 * largest_gradient)
            else:
                is_same = is_close(one, other, self.watch.tolerance)
            if not is_same:
                different.add(name)
        return different


def _is_saved(variable: Variable) -> bool:
    return variable.is_in_state_dict or isinstance(variable.value, nn.Parameter)


def _is_plain_data(variable: Variable) -> bool:
    """Any other object is known only by its identity, and a new one need not be a different one."""
    return isinstance(variable.value, GENERATORS) or can_encode(variable.value)
