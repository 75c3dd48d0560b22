"""Playing one rank of many in a single process. torch's fake process group lets the real DDP run without the others."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anyrank.launch.process_state import preserve_process_state
from anyrank.scripts.patching import wrap
from anyrank.trainers import Options
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.invariance.terms import Sums
from anyrank.trainers.steps.shards.tree_sum import TreeSum

from .hollow import is_hollow

T = TypeVar("T")


class OneOfManyRanks(DistributedContext):
    """All other ranks are taken to hold and to say the same as this one. A fake all-reduce changes nothing."""

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.world_size

    def all_reduce_sum(self, tensors: Mapping[str, Tensor], purpose: str) -> dict[str, Tensor]:
        sums = super().all_reduce_sum(tensors, purpose)
        return sums if self.world_size == 1 else {name: each.mul_(self.world_size) for name, each in sums.items()}

    def _read_sum(self, tensor: Tensor, group: Any = None) -> list[float]:
        return [value * self.world_size for value in super()._read_sum(tensor, group)]

    def broadcast_object(self, value: T) -> T:
        return value


@contextmanager
def fullest_rank(options: Options) -> Iterator[DistributedContext]:
    """Play the last rank, which gets the most samples and the most shards if they do not divide evenly."""
    world_size = options.processes or 1
    variables = {"ACCELERATE_USE_CPU": "1", "ACCELERATE_DYNAMO_BACKEND": "no"}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(preserve_process_state())
        if world_size > 1:
            os.environ.update(RANK=str(world_size - 1), LOCAL_RANK=str(world_size - 1))
            _join_fake_ranks(world_size, stack)
        if options.zero_redundancy:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # This import takes a moment.

            stack.enter_context(wrap(ZeroRedundancyOptimizer, "_partition_parameters", _with_largest_share_last))

        # Accelerate has no fp16 for a CPU, so it is told of that only once it has started.
        is_fp16 = options.precision == "fp16"
        startable = options.model_copy(update={"precision": "bf16"}) if is_fp16 else options
        distributed = OneOfManyRanks(startable)
        if world_size > 1:
            distributed._host_group = distributed.group  # As between GPUs, flags then travel apart from large tensors.
        if is_fp16:
            distributed.autocast_dtype = torch.float16
            distributed.accelerator.state._mixed_precision = "fp16"
        yield distributed


def run_collective(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if "gather" in operator.name():  # The fake group would fill the results, and they would then take memory.
        args = tree_map_only(Tensor, lambda tensor: tensor.new_empty(0) if is_hollow(tensor) else tensor, args)
    return operator(*args, **kwargs)


def _join_fake_ranks(world_size: int, stack: ExitStack) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def new_fake_group(real: Any, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs | {"backend": "fake"})

    dist.init_process_group("fake", rank=world_size - 1, world_size=world_size, store=FakeStore())
    stack.callback(dist.destroy_process_group)
    stack.enter_context(wrap(dist, "new_group", new_fake_group))
    stack.enter_context(wrap(TreeSum, "_sum_known_names", _sums_of_own_names))


def _sums_of_own_names(real: Any, tree_sum: TreeSum, subtrees: list[Sums], has_new_name: bool) -> tuple[Sums, bool]:
    """With --shards, the ranks tell each other among their gradients which of those they have. That gets lost here."""
    real(tree_sum, subtrees, has_new_name)
    own = {} if has_new_name else {name: tensor for subtree in subtrees for name, tensor in subtree.items()}
    return {name: tensor.clone() for name, tensor in own.items()}, has_new_name


def _with_largest_share_last(real: Any, *args: Any, **kwargs: Any) -> list[Any]:
    def size(groups: list[dict[str, Any]]) -> int:
        return sum(parameter.numel() for group in groups for parameter in group["params"])

    return sorted(real(*args, **kwargs), key=size)
