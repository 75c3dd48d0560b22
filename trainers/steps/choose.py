"""Which kind of step a phase takes, and the context in which its micro-batches run."""

from contextlib import ExitStack

from ..distributed.context import DistributedContext
from ..invariance.batchnorm import CrossRankBatchNorm, sync_batch_norm
from ..invariance.dry_run import DryRunner
from ..invariance.global_count import loss_mentions_mean
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.splitting.splitter import Splitter
from ..options import Options
from ..recipe import Phase, Recipe
from .backprop import BackpropStep
from .base import TrainStep
from .local_rule import LocalRuleStep
from .several_updates import SeveralUpdatesStep
from .shards.buffers import ShardBuffers
from .shards.context import ShardContext
from .shards.steps import ShardedRuleStep, ShardedStep


def make_train_step(recipe: Recipe, phase: Phase, options: Options, splitter: Splitter) -> TrainStep:
    if phase.updates:
        return SeveralUpdatesStep(recipe, phase, options, splitter)
    if isinstance(splitter.context, ShardContext):
        sharded_class = ShardedRuleStep if phase.rule else ShardedStep
        return sharded_class(recipe, phase, options, splitter)
    step_class = LocalRuleStep if phase.rule else BackpropStep
    return step_class(recipe, phase, options, splitter)


def make_splitter(runner: DryRunner, options: Options, distributed: DistributedContext, cleanup: ExitStack) -> Splitter:
    """`runner` is that of the calibration. `cleanup` undoes what is done to the model's layers."""
    context = _make_context(runner, options, distributed, cleanup)
    splitter = Splitter(context, distributed, runner if options.calibrate and not options.shards else None, cleanup)
    if distributed.world_size > 1 or options.accumulate > 1:
        splitter.start_planning()
    return splitter


def _make_context(
    runner: DryRunner, options: Options, distributed: DistributedContext, cleanup: ExitStack
) -> MicroBatchContext:
    recipe = runner.recipe
    has_means = runner.has_seen_means
    context: MicroBatchContext
    if options.shards:
        buffers = ShardBuffers(recipe.model)
        if options.calibrate:
            shard_runner = runner.renewed()
            with distributed.alone():
                buffers.include_those_that_change(shard_runner, options.samples_at_once)
            has_means = shard_runner.has_seen_means
        context = ShardContext(recipe, buffers, options.seed, distributed)
    elif distributed.world_size > 1:
        batch_norm = cleanup.enter_context(sync_batch_norm(recipe.model, distributed))
        context = MicroBatchContext(recipe, batch_norm, runner.rng_mode, distributed)
    else:
        # This CrossRankBatchNorm is not installed, so one process keeps torch's own BatchNorm.
        context = MicroBatchContext(recipe, CrossRankBatchNorm(), runner.rng_mode, distributed)
    context.counters = runner.counters_to_try[-1]
    context.has_means = has_means or loss_mentions_mean(recipe)
    return context
