"""Which kind of step a phase takes."""

from ..distributed.context import DistributedContext
from ..invariance.micro_batch import MicroBatchContext
from ..options import Options
from ..recipe import Phase, Recipe
from ..steps import BackpropStep, TrainStep
from .local_rule import LocalRuleStep
from .several_updates import SeveralUpdatesStep


def make_train_step(
    recipe: Recipe, phase: Phase, options: Options, distributed: DistributedContext, context: MicroBatchContext
) -> TrainStep:
    if phase.rule:
        return LocalRuleStep(recipe, phase, options, distributed, context)
    if phase.updates:
        return SeveralUpdatesStep(recipe, phase, options, distributed, context)
    return BackpropStep(recipe, phase, options, distributed, context)
