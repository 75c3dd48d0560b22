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
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..distributed.collective_log import CollectiveLog
from ..distributed.context import DistributedContext
from ..locations import user_location
from ..patches import replacing

SYNC_BATCH_NORM_DEVICES = {"cuda"}  # Where torch's own SyncBatchNorm works.

AllReduce = Callable[[Tensor], object]  # Sums a tensor over the ranks, in place.


@contextmanager
def sync_batch_norm(model: nn.Module, distributed: DistributedContext) -> Iterator["CrossRankBatchNorm"]:
    """Synchronize the model's BatchNorm layers until the context ends. All ranks must enter it together."""
    # In a group of their own, these all-reduces cannot meet DDP's if the ranks take different branches.
    group = dist.new_group() if distributed.device.type == "cpu" and _batch_norm_layers(model) else None
    with CrossRankBatchNorm(partial(dist.all_reduce, group=group), distributed.collectives).installed(model) as layers:
        yield layers


@contextmanager
def without_torchs_sync_batch_norm(model: nn.Module) -> Iterator[None]:
    """Turn SyncBatchNorm layers into plain ones for a while. DDP refuses that class on a CPU, and it is not needed."""
    classes = {layer: type(layer) for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)}
    for layer in classes:
        layer.__class__ = _BatchNormOfAnyShape  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer, cls in classes.items():
            layer.__class__ = cls


class _BatchNormOfAnyShape(_BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _batch_norm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


class CrossRankBatchNorm(TorchFunctionMode):
    """Intercepts the calls that BatchNorm layers make to `F.batch_norm`.

    Unlike `convert_sync_batchnorm`, this replaces no layer, so a subclass keeps its own `forward`.
    """

    def __init__(self, all_reduce: AllReduce = dist.all_reduce, collectives: CollectiveLog | None = None) -> None:
        super().__init__()
        self.all_reduce = all_reduce
        self.collectives = collectives or CollectiveLog()
        self.enabled = True
        self.is_padding = False  # A padding sample must not count in the statistics.
        self._layer_description = ""  # Of the layer that is running.

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[Self]:
        with ExitStack() as stack:
            for name, layer in _batch_norm_layers(model).items():
                forward = partial(self._forward, layer, f"the layer {name} ({type(layer).__name__})")
                stack.enter_context(replacing(layer, "forward", forward))
            yield self

    @torch.compiler.disable
    def _forward(self, layer: _BatchNorm, description: str, /, *args: Any, **kwargs: Any) -> Any:
        self._layer_description = description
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
        location = user_location()
        self.collectives.record(self._layer_description, location)
        if x.device.type in SYNC_BATCH_NORM_DEVICES:
            from torch.nn.modules._functions import SyncBatchNorm  # The public layer cannot leave padding out.

            if running_mean is None:  # The kernel takes its dtype from these, and without them from a half-precision x.
                running_mean, running_var = x.new_zeros(2, x.shape[1], dtype=full_precision)
            args = (weight, bias, running_mean, running_var, eps, momentum, dist.group.WORLD, dist.get_world_size())
            if x.numel() and not self.is_padding:
                return SyncBatchNorm.apply(x, *args)
            # A padding sample joins the collectives with an empty batch. Concatenating the empty result keeps it in
            # the graph, so that this rank also joins the collectives of the backward pass.
            empty = SyncBatchNorm.apply(x[:0].to(full_precision), *args)
            # Its own result counts nowhere, but must be normalized somehow. Otherwise it would grow from layer to
            # layer until it overflows, and 0 times infinity is NaN.
            return torch.cat([empty, normalize_each_sample(x.to(full_precision), weight, bias)]).to(x.dtype)

        precise_x = x.to(full_precision)
        with torch.no_grad():
            mean, var, count = self._global_statistics(precise_x)
            if running_mean is not None and running_var is not None:
                step = momentum * (count > 1).to(mean.dtype)  # Without any sample, the statistics stay as they are.
                running_mean.lerp_(mean, step)
                running_var.lerp_(var * count / (count - 1).clamp(min=1), step)

        description = f"the backward pass of {self._layer_description}"
        is_padding = self.is_padding

        def sum_over_ranks(tensor: Tensor) -> Tensor:
            self.collectives.record(description, location)
            total = tensor.clone(memory_format=torch.contiguous_format)
            self.all_reduce(total)
            return total

        output = _Normalize.apply(precise_x, weight, bias, mean, var, count, eps, is_padding, sum_over_ranks)
        return output.to(x.dtype)

    def _global_statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each channel's mean and biased variance over all ranks, and the number of values behind them."""
        if x.numel():
            local_mean, local_var = torch.batch_norm_update_stats(x, None, None, 0.0)
        else:  # A mask may have selected none of this rank's samples.
            local_mean, local_var = x.new_zeros(2, x.shape[1])
        local_count = 0 if self.is_padding else x.numel() // x.shape[1]

        # Each rank fills its own row of a table of zeros, so the all-reduce gathers the rows.
        table = local_mean.new_zeros(3, dist.get_world_size(), len(local_mean))
        table[:, dist.get_rank()] = torch.stack([local_mean, local_var, torch.full_like(local_mean, local_count)])
        self.all_reduce(table)
        means, variances, counts = table

        count = counts.sum(0).clamp(min=1)
        mean = (means * counts).sum(0) / count
        var = ((variances + (means - mean).square()) * counts).sum(0) / count
        return mean, var, count


def normalize_each_sample(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """This keeps activations as large as BatchNorm would, without looking at any other sample."""
    return torch.group_norm(x, 1, weight, bias) if x.numel() else x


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
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x, torch.ones_like(mean) if weight is None else weight, mean, var, count)
        ctx.eps = eps
        ctx.is_padding = is_padding
        ctx.sum_over_ranks = sum_over_ranks
        return F.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # grad_x = weight * invstd * (grad - mean(grad) - x_hat * mean(grad * x_hat)), with both means over all ranks.
        # The other two gradients are sums over this rank's samples. DDP adds them up like any other parameter's.
        needs_second_derivative = torch.is_grad_enabled()  # This is so under `create_graph=True`.
        if needs_second_derivative or not grad.numel():
            grads = _differentiable_backward(ctx, grad)
        else:
            grads = _fused_backward(ctx, grad)
        return tuple(grads[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def _fused_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    x, weight, mean, var, count = ctx.saved_tensors
    invstd = (var + ctx.eps).rsqrt()
    _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
        grad, x, weight, None, None, mean, invstd, True, ctx.eps, [False, True, True]
    )
    if not ctx.needs_input_grad[0]:
        return None, grad_weight, grad_bias

    local_sums = torch.stack([grad_weight, grad_bias])
    sums = ctx.sum_over_ranks(torch.zeros_like(local_sums) if ctx.is_padding else local_sums)
    scale = torch.zeros_like(invstd) if ctx.is_padding else weight * invstd
    slope, offset = -scale * sums / count
    grad_x = F.batch_norm(x, mean, var, slope, offset, training=False, eps=ctx.eps)
    grad_x.addcmul_(grad, _per_channel(scale, x))
    return grad_x, grad_weight, grad_bias


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The same in plain tensor operations, so that a gradient penalty can backpropagate through it."""
    x, weight, mean, var, count = ctx.saved_tensors
    other_axes = [0, *range(2, x.dim())]

    def mean_over_ranks(local_sums: Tensor) -> Tensor:
        sample_weight = 0 if ctx.is_padding else 1
        return _SumOverRanks.apply(local_sums * sample_weight, ctx.sum_over_ranks) / count

    if torch.is_grad_enabled():  # The saved statistics are constants, so they are computed again from x.
        mean = mean_over_ranks(x.sum(other_axes))
        var = mean_over_ranks((x - _per_channel(mean, x)).square().sum(other_axes))
    invstd = (var + ctx.eps).rsqrt()
    x_hat = (x - _per_channel(mean, x)) * _per_channel(invstd, x)
    grad_weight = (grad * x_hat).sum(other_axes)
    grad_bias = grad.sum(other_axes)
    if not ctx.needs_input_grad[0]:
        return None, grad_weight, grad_bias

    slope, offset = mean_over_ranks(torch.stack([grad_weight, grad_bias]))
    grad_x = (grad - _per_channel(offset, x) - x_hat * _per_channel(slope, x)) * _per_channel(weight * invstd, x)
    return grad_x, grad_weight, grad_bias


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. Every rank uses the sum, so its gradient is the sum of their gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.sum_over_ranks = sum_over_ranks
        return sum_over_ranks(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.sum_over_ranks), None


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts against `x`."""
    return values.view(-1, *[1] * (x.dim() - 2))
