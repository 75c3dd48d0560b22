"""Running some samples of a real batch whole and in two halves, to see whether the split changes the result.

The dry run does the same with five samples before training. This also finds what begins late, or shows only on rare
samples. It runs on each rank by itself, without collectives, and leaves no trace in the run.

With --shards the split is fixed, so the two halves serve to look for state that one shard leaves for the next.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

from ..batching.dataset_state import preserve_own_generators
from ..batching.rng import fork_global_rngs
from ..distributed.collective_log import CollectiveForbidden
from ..distributed.context import DistributedContext
from ..dry_run.checks import check_call
from ..dry_run.runner import DryRunner, RecipeCall
from ..findings import Finding
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.random_ops import PerSampleRNGMode
from ..invariance.terms import Sums, add_to
from ..recipe import Counters, Recipe
from ..shards.context import ShardContext
from ..shards.escaping_state import find_escaping_state
from .rollback import Rollback


class SplitCheck:
    def __init__(self, recipe: Recipe, context: MicroBatchContext, distributed: DistributedContext) -> None:
        self.recipe = recipe
        self.context = context
        self.rng_mode = context.rng_mode
        self.distributed = distributed
        self.is_possible = True
        self._explained: set[str] = set()  # The sums and variables whose difference has been looked into.
        self._unknown_ops: list[Finding] = []  # Random ops that the dry run did not meet.

    def run(self, call: RecipeCall, indices: Sequence[int], seed: int, counters: Counters) -> list[Finding]:
        """Check `call` on the samples at `indices`, of which there must be an even number."""
        rollback = Rollback(self.recipe)
        self.is_possible = rollback.is_complete
        if not self.is_possible:
            return []

        runner = self._make_runner(indices, seed)
        runner.context.counters = counters
        modes = {module: module.training for module in self.recipe.model.modules()}
        try:
            with fork_global_rngs(), preserve_own_generators(call.dataset), self.distributed.collectives.forbidden():
                if isinstance(self.context, ShardContext):
                    with runner.replacing_batch_norm():
                        return find_escaping_state(runner, call, self.context.buffers, rollback)
                return self._check(runner, call, rollback)
        except CollectiveForbidden:
            self.is_possible = False  # The recipe talks to the other ranks, so it cannot run on one alone.
            return []
        except Exception:  # A real step on such samples would fail too, and then say more.
            return []
        finally:
            rollback.restore()
            for module, training in modes.items():
                module.training = training

    def _make_runner(self, indices: Sequence[int], seed: int) -> DryRunner:
        # The runner gets its own copy of what is known about the random ops, since it may add to that.
        rng_mode = PerSampleRNGMode()
        rng_mode.plans = {site: copy(plan) for site, plan in self.rng_mode.plans.items()}
        rng_mode.unkeyed_ops = list(self.rng_mode.unkeyed_ops)
        self._unknown_ops = []
        if self.rng_mode.on_unknown_op:
            rng_mode.on_unknown_op = self._unknown_ops.append
        distributed = self.distributed
        runner = DryRunner(self.recipe, distributed.device, distributed.dtype, rng_mode, distributed.autocast_dtype)
        runner.use_samples(indices, seed)
        return runner

    def _check(self, runner: DryRunner, call: RecipeCall, rollback: Rollback) -> list[Finding]:
        def run(*sample_groups: Sequence[int]) -> tuple[Sums, dict[str, Any]]:
            """Run each group as a batch. Returns the total of their sums, and the state that the last one left."""
            totals: Sums = {}
            for samples in sample_groups:
                with runner.replacing_batch_norm():
                    add_to(totals, runner.run(call, samples, reset=False))
                state = rollback.restore()
            return totals, state

        first = runner.first_half
        second = runner.second_half
        whole, state_after_whole = run(runner.whole)
        halves, state_after_half = run(first, second)
        if self._unknown_ops:
            return self._unknown_ops  # These explain any difference.
        sums = set(runner.differences(whole, halves)) - self._explained
        paths = state_after_whole.keys() | state_after_half.keys()
        variables = {path for path in paths if state_after_whole.get(path) != state_after_half.get(path)}
        variables -= self._explained

        if sums:
            # Another batch size means other kernels, and their rounding can flip a spike or an argmax. So the
            # difference counts only if it also shows between batches of one size, or for both halves separately.
            first_twice, _ = run((*first, *first))
            second_twice, _ = run((*second, *second))
            mixed, _ = run((*first, *second), (*second, *first))
            unmixed = dict(first_twice)
            add_to(unmixed, second_twice)
            depends_on_others = set(runner.differences(mixed, unmixed))
            depends_on_size = set(runner.differences(first_twice, run(first, first)[0]))
            depends_on_size &= set(runner.differences(second_twice, run(second, second)[0]))
            sums &= depends_on_others | depends_on_size
        if not sums and not variables:
            return []

        # Only now come the dry run's slower checks. They find the line, and clear a variable that is only a cache.
        self._explained |= sums | variables
        with runner.preserving_model():
            return list(check_call(runner, call, confirmed_sums=sums))
