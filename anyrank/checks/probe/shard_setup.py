"""Whether the options and the machines of a run suit --shards."""

from collections.abc import Mapping, Sequence

from torch.nn.modules.batchnorm import _BatchNorm

from anyrank.trainers.checkpoint.environment import environment_changes
from anyrank.trainers.errors import UsageError
from anyrank.trainers.invariance.dry_run import DryRunner, recipe_calls
from anyrank.trainers.options import Options
from anyrank.trainers.recipe import Recipe


def remarks_on_shards(recipe: Recipe, options: Options, environments: Sequence[Mapping[str, str]]) -> list[str]:
    """`environments` holds each rank's result of `describe_environment`."""
    remarks = []
    if _gives_batch_norm_one_sample(recipe, options):
        remarks.append(
            f"With {options.shards} shards of a batch of {options.batch_size}, BatchNorm gets a single sample at a "
            "time. Lower --shards, or raise --batch-size."
        )
    for rank, environment in enumerate(environments):
        changes = environment_changes(environments[0], environment)
        if changes:
            remarks.append(
                f"Between rank 0 and rank {rank}, {' and '.join(changes)}, so the bits may depend on which rank runs "
                "a shard."
            )
            break
    return remarks


def require_shards_large_enough(runner: DryRunner, options: Options) -> None:
    """BatchNorm can train on one image, but not on one vector. A later phase would find that out only much later."""
    if not _gives_batch_norm_one_sample(runner.recipe, options):
        return
    try:
        with runner.isolated(keeps_batch_norm=True):
            for call in recipe_calls(runner.recipe):
                runner.forward(call, (0,))
    except Exception as error:  # Any other error is for the dry run or for training to report.
        if "more than 1 value per channel" in str(error):
            raise UsageError(
                f"With {options.shards} shards of a batch of {options.batch_size}, BatchNorm would get a single value "
                "to normalize. Give --batch-size at least twice the number of --shards."
            ) from None


def _gives_batch_norm_one_sample(recipe: Recipe, options: Options) -> bool:
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in recipe.model.modules())
    return has_batch_norm and options.samples_at_once == 1
