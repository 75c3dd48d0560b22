"""Synchronized BatchNorm: its mean and variance are taken over the samples of all ranks.

On GPUs this is torch's SyncBatchNorm. That refuses CPU tensors, so on CPUs the code here runs the fused kernels of
plain BatchNorm, with one all-reduce in the forward pass and one in the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..distributed.context import DistributedContext
from ..distributed.socket_all_reduce import socket_all_reduce

SYNC_BATCH_NORM_DEVICES = {"cuda"}  # Where torch's own SyncBatchNorm works.

AllReduce = Callable[[Tensor], object]  # Sums a tensor over the ranks, in place.


@contextmanager
def sync_batch_norm(model: nn.Module, distributed: DistributedContext) -> Iterator["CrossRankBatchNorm"]:
    """Synchronize the model's BatchNorm layers until the context ends. All ranks must enter it together."""
    with ExitStack() as stack:
        all_reduce: AllReduce = dist.all_reduce
        if distributed.device.type == "cpu" and distributed.is_single_machine and _batch_norm_layers(model):
            all_reduce = stack.enter_context(socket_all_reduce())
        yield stack.enter_context(CrossRankBatchNorm(all_reduce).installed(model))


def _batch_norm_layers(model: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


class CrossRankBatchNorm(TorchFunctionMode):
    """Intercepts the calls that BatchNorm layers make to `F.batch_norm`.

    Unlike `convert_sync_batchnorm`, this replaces no layer, so a subclass keeps its own `forward`.
    """

    def __init__(self, all_reduce: AllReduce = dist.all_reduce) -> None:
        super().__init__()
        self.all_reduce = all_reduce
        self.enabled = True
        self.is_padding = False  # A padding sample must not count in the statistics.

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[Self]:
        layers = _batch_norm_layers(model)
        for layer in layers:
            vars(layer)["forward"] = partial(self._forward, layer)
        try:
            yield self
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    @torch.compiler.disable
    def _forward(self, layer: _BatchNorm, *args: Any, **kwargs: Any) -> Any:
        with self if self.enabled else nullcontext():
            return type(layer).forward(layer, *args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is F.batch_norm and kwargs["training"]:
            del kwargs["training"]
            return self.batch_norm(*args, **kwargs)
        return function(*args, **kwargs)

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """What `F.batch_norm` does in training mode, with the statistics of all ranks."""
        full_precision = torch.promote_types(x.dtype, torch.float32)
        if x.device.type in SYNC_BATCH_NORM_DEVICES:
            args = (weight, bias, running_mean, running_var, eps, momentum, dist.group.WORLD, dist.get_world_size())
            if not self.is_padding:
                return SyncBatchNorm.apply(x, *args)
            # A padding sample joins the collectives with an empty batch. Concatenating the empty result keeps it in
            # the graph, so that this rank also joins the collectives of the backward pass.
            empty = SyncBatchNorm.apply(x[:0].to(full_precision), *args)
            return torch.cat([empty.to(x.dtype), x])

        precise_x = x.to(full_precision)
        with torch.no_grad():
            mean, var, count = self._global_statistics(precise_x)
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(var * count / (count - 1), momentum)
        output = _Normalize.apply(precise_x, weight, bias, mean, var, count, eps, self.is_padding, self.all_reduce)
        return output.to(x.dtype)

    def _global_statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each channel's mean and biased variance over all ranks, and the number of values behind them."""
        local_mean, local_var = torch.batch_norm_update_stats(x, None, None, 0.0)
        local_count = 0 if self.is_padding else x.numel() // x.shape[1]

        # Each rank fills its own row of a table of zeros, so the all-reduce gathers the rows.
        table = local_mean.new_zeros(3, dist.get_world_size(), len(local_mean))
        table[:, dist.get_rank()] = torch.stack([local_mean, local_var, torch.full_like(local_mean, local_count)])
        self.all_reduce(table)
        means, variances, counts = table

        count = counts.sum(0)
        mean = (means * counts).sum(0) / count
        var = ((variances + (means - mean).square()) * counts).sum(0) / count
        return mean, var, count


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics, and backpropagates as if they had been computed from all ranks' inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        var: Tensor,
        count: Tensor,
        eps: float,
        is_padding: bool,
        all_reduce: AllReduce,
    ) -> Tensor:
        ctx.save_for_backward(x, torch.ones_like(mean) if weight is None else weight, mean, var, count)
        ctx.eps = eps
        ctx.is_padding = is_padding
        ctx.all_reduce = all_reduce
        return F.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var, count = ctx.saved_tensors
        invstd = (var + ctx.eps).rsqrt()
        # These two are sums over this rank's samples. DDP adds them up like any other parameter's gradient.
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, invstd, True, ctx.eps, [False, True, True]
        )

        grad_x = None
        if ctx.needs_input_grad[0]:
            # grad_x = scale * (grad - mean(grad) - x_hat * mean(grad * x_hat)), with both means over all ranks.
            sums = torch.stack([grad_weight, grad_bias])
            ctx.all_reduce(sums)
            scale = torch.zeros_like(invstd) if ctx.is_padding else weight * invstd
            slope, offset = -scale * sums / count
            grad_x = F.batch_norm(x, mean, var, slope, offset, training=False, eps=ctx.eps)
            per_channel = (-1,) + (1,) * (x.dim() - 2)
            grad_x.addcmul_(grad, scale.view(per_channel))

        grads = [grad_x, grad_weight, grad_bias]
        return tuple(grads[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))
