"""The probe: running a few samples, to find what even anyrank cannot make the same on any number of processes.

Training calls it before the first step, the guards call it on real batches, and `anyrank check` calls it on a pretend
GPU. It runs on each rank by itself, and leaves no trace in the run. With --shards, it looks for state that one shard
leaves for the next.
"""

from collections.abc import Iterator, Sequence

from anyrank.trainers.batching.dataset_state import preserve_own_generators
from anyrank.trainers.invariance.calibration import Calibration
from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall
from anyrank.trainers.recipe import Counters
from anyrank.trainers.steps.shards.buffers import ShardBuffers

from ..findings import Finding
from .batch_checks import check_loading, require_monitored_score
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
                    yield from filter(None, [check_loading(runner, call)])
                    runner.run(call, runner.whole, backward=True)
            if not has_findings and not self.calibration.error:
                require_monitored_score(runner)

    def during_training(self, call: RecipeCall, indices: Sequence[int], seed: int, counters: Counters) -> list[Finding]:
        """Check `call` on the samples at `indices`, of which there must be an even number."""
        runner = self._make_runner()
        runner.use_samples(indices, seed)
        runner.context.counters = counters
        try:
            if not self.shard_buffers:
                with preserve_own_generators(call.dataset):
                    return list(filter(None, [check_loading(runner, call)]))
            with runner.isolated():
                self.can_run_during_training = runner.snapshot.is_complete
                if not self.can_run_during_training:
                    return []
                return find_escaping_state(runner, call, self.shard_buffers)
        except Exception:  # A real step on such samples would fail too, and then say more.
            return []

    def _make_runner(self) -> DryRunner:
        runner = self.calibration.runner
        return runner.renewed(rng_mode=runner.rng_mode.copy())
