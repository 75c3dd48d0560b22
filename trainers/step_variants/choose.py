"""Which kind of step a phase takes."""

from ..distributed.context import DistributedContext
from ..invariance.micro_batch import MicroBatchContext
from ..options import Options
from ..recipe import Phase, Recipe
from ..shards.context import ShardContext
from ..steps import BackpropStep, TrainStep
from .local_rule import LocalRuleStep
from .several_updates import SeveralUpdatesStep
from .sharded import ShardedRuleStep, ShardedStep


def make_train_step(
    recipe: Recipe, phase: Phase, options: Options, distributed: DistributedContext, context: MicroBatchContext
) -> TrainStep:
    if phase.updates:
        return SeveralUpdatesStep(recipe, phase, options, distributed, context)
    if isinstance(context, ShardContext):
        sharded_class = ShardedRuleStep if phase.rule else ShardedStep
        return sharded_class(recipe, phase, options, distributed, context)
    step_class = LocalRuleStep if phase.rule else BackpropStep
    return step_class(recipe, phase, options, distributed, context)
