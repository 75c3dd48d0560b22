"""Warnings about a run with --shards that its options or its machines call for."""

from collections.abc import Mapping, Sequence

from torch.nn.modules.batchnorm import _BatchNorm

from ..options import Options
from ..recipe import Recipe
from .determinism import environment_changes


def remarks_on_shards(recipe: Recipe, options: Options, environments: Sequence[Mapping[str, str]]) -> list[str]:
    """`environments` holds each rank's result of `describe_environment`."""
    remarks = []
    if options.accumulate > 1:
        remarks.append(
            "--accumulate has no effect with --shards, since a process runs one shard at a time. "
            "To save more memory, start a run with more shards."
        )
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in recipe.model.modules())
    if has_batch_norm and options.micro_batch_size == 1:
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
