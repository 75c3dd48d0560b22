"""The probe: running a few samples whole and in two halves, to see whether the split changes the result.

Training calls it before the first step, the guards call it on real batches, and `anyrank check` calls it on a pretend
GPU. It runs on each rank by itself, and leaves no trace in the run.

With --shards the split is fixed, so the two halves serve to look for state that one shard leaves for the next.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from anyrank.trainers.distributed.collective_log import CollectiveForbidden
from anyrank.trainers.invariance.calibration import Calibration
from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall
from anyrank.trainers.invariance.randomness.plain import RandomOp
from anyrank.trainers.invariance.terms import Sums, add_to
from anyrank.trainers.recipe import Counters
from anyrank.trainers.steps.shards.buffers import ShardBuffers

from ..findings import Finding
from . import diagnose
from .batch_checks import check_call, require_monitored_score
from .escaping_state import find_escaping_state


class SplitProbe:
    """`shard_buffers` and `shard_size` are for a run with --shards."""

    def __init__(
        self, calibration: Calibration, shard_buffers: ShardBuffers | None = None, shard_size: int = 0
    ) -> None:
        self.calibration = calibration
        self.shard_buffers = shard_buffers
        self.shard_size = shard_size
        self.can_run_during_training = True
        self._explained: set[str] = set()  # The sums and variables whose difference has been looked into.

    def before_training(self) -> Iterator[Finding]:
        """Check each path that the calibration has seen the recipe take. This raises whatever the recipe raises."""
        runner = self._make_runner()
        with runner.isolated():
            has_findings = False
            for call, counters, seed in self.calibration.trials:
                runner.context.counters = counters
                runner.seed = seed
                if self.shard_buffers:
                    runner.use_evenly_spaced(call, 2 * self.shard_size)
                    findings = find_escaping_state(runner, call, self.shard_buffers)
                    has_findings |= bool(findings)
                    yield from findings
                else:
                    yield from check_call(runner, call)
            if not has_findings and not self.calibration.error:
                require_monitored_score(runner)

    def during_training(self, call: RecipeCall, indices: Sequence[int], seed: int, counters: Counters) -> list[Finding]:
        """Check `call` on the samples at `indices`, of which there must be an even number."""
        runner = self._make_runner()
        runner.use_samples(indices, seed)
        runner.context.counters = counters
        try:
            with runner.isolated():
                self.can_run_during_training = runner.snapshot.is_complete
                if not self.can_run_during_training:
                    return []
                if self.shard_buffers:
                    return find_escaping_state(runner, call, self.shard_buffers)
                return self._check_if_suspect(runner, call)
        except CollectiveForbidden:
            self.can_run_during_training = False  # The recipe talks to the other ranks, so it cannot run on one alone.
            return []
        except Exception:  # A real step on such samples would fail too, and then say more.
            return []

    def _make_runner(self) -> DryRunner:
        runner = self.calibration.runner
        return runner.renewed(rng_mode=runner.rng_mode.copy())

    def _check_if_suspect(self, runner: DryRunner, call: RecipeCall) -> list[Finding]:
        """The full checks are slow, so they run only if three forward passes show a difference."""

        def run(*sample_groups: Sequence[int]) -> tuple[Sums, dict[str, Any]]:
            """Run each group as a batch. Returns the total of their sums, and the state that the last one left."""
            totals: Sums = {}
            for samples in sample_groups:
                add_to(totals, runner.run(call, samples, reset=False))
                state = runner.snapshot.changed()
                runner.snapshot.restore()
            return totals, {str(variable): value for variable, value in state.items()}

        unknown_ops: list[RandomOp] = []
        runner.rng_mode.on_unknown_op = unknown_ops.append
        first = runner.first_half
        second = runner.second_half
        whole, state_after_whole = run(runner.whole)
        halves, state_after_half = run(first, second)
        if unknown_ops:
            return list(map(diagnose.unknown_random_op, unknown_ops))  # These explain any difference.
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

        # The full checks find the line, and clear a variable that is only a cache.
        self._explained |= sums | variables
        return list(check_call(runner, call, confirmed_sums=sums))
