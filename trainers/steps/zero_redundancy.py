"""--zero-redundancy: each rank keeps the optimizer's state for only a share of the parameters, and updates only those.

torch's ZeroRedundancyOptimizer chooses the shares, and broadcasts the new weights. The recipe's own optimizer still
does the update, and goes on holding the state and all parameter groups. So schedules, fp16's scaler and checkpoints see
the optimizer that they always see, and a run can begin to divide its state at any step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..distributed.context import DistributedContext
from ..distributed.world import among_all_ranks
from ..errors import UsageError
from ..patches import replacing
from ..state.optimizer_state import has_torchs_step, parameters_of


def can_be_divided(optimizer: Optimizer) -> bool:
    """torch's optimizers treat each parameter alone. Another, or a user's hook, may take a norm over all of them."""
    kinds = {(parameter.dtype, parameter.device, parameter.layout) for parameter in parameters_of(optimizer)}
    return has_torchs_step(optimizer) and len(kinds) == 1


class DividedState:
    """All ranks must call each method together."""

    def __init__(self, optimizer: Optimizer, distributed: DistributedContext) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # This import takes a moment.

        self.optimizer = optimizer
        self.distributed = distributed
        groups = [{"params": group["params"]} for group in optimizer.param_groups]
        with among_all_ranks():
            self.zero: Any = ZeroRedundancyOptimizer(groups, _Share, distributed.group)  # type: ignore[arg-type]
        self._identities = list(map(id, parameters_of(optimizer)))
        self.own = set(parameters_of(self.zero.optim))
        self.keep_own_share()

    def step(self, update: Callable[[], None]) -> None:
        """`update` runs while the optimizer has only this rank's parameters."""
        if list(map(id, parameters_of(self.optimizer))) != self._identities:
            raise UsageError(
                "The optimizer has got other parameters, which --zero-redundancy cannot follow. Use phases."
            )
        pairs = zip(self.optimizer.param_groups, self.zero.optim.param_groups, strict=True)
        own_groups = [group | {"params": share["params"]} for group, share in pairs]
        with replacing(self.optimizer, "param_groups", own_groups):
            update()
        with among_all_ranks():
            self.zero._sync_params()  # This is the second half of its `step`, which would run torch's step hooks again.

    def gather_on_main_rank(self) -> None:
        """For a checkpoint. The others' state arrives in the main rank's host memory, one parameter at a time.

        torch's `consolidate_state_dict` would send each share in one piece, through the GPU.
        """
        for parameter in parameters_of(self.optimizer):
            own = self.optimizer.state.get(parameter) if parameter in self.own else None
            sent = None if self.distributed.is_main else tree_map_only(Tensor, Tensor.cpu, own)
            for state in self.distributed.all_gather_object(sent):
                if state and self.distributed.is_main:
                    self.optimizer.state[parameter] = state

    def keep_own_share(self) -> None:
        for parameter in self.optimizer.state.keys() - self.own:
            del self.optimizer.state[parameter]


class _Share(NamedTuple):
    """ZeroRedundancyOptimizer makes this in place of an optimizer for this rank's parameters."""

    param_groups: list[dict[str, Any]]
