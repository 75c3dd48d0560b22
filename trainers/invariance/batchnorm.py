"""Synchronized BatchNorm: its mean and variance are taken over the samples of all ranks.

The passes over the activations are torch's own fused kernels, with one all-reduce in the forward pass and one in the
backward pass. torch's SyncBatchNorm does the same, but it refuses CPU tensors, waits for the GPU in every layer,
cannot leave a padding sample out, and has no second derivative.
"""

from collections.abc import Callable, Iterator, MutableSet
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..distributed.collective_log import CollectiveLog
from ..distributed.context import DistributedContext
from ..distributed.gate import note_of
from ..distributed.joining import SumOverRanks
from ..locations import user_location
from ..patches import replacing_forward


@contextmanager
def sync_batch_norm(model: nn.Module, distributed: DistributedContext) -> Iterator["CrossRankBatchNorm"]:
    """Synchronize the model's BatchNorm layers until the context ends. All ranks must enter it together."""
    batch_norm = CrossRankBatchNorm(distributed.group, distributed.collectives)
    widths = [layer.num_features for layer in _batch_norm_layers(model).values()]
    if distributed.device.type == "cpu" and widths:
        # gloo aborts if two different collectives meet. With a group and a size of their own, these all-reduces can
        # meet only each other, and ranks that have taken different branches are told so.
        batch_norm.group = distributed.new_group()
        batch_norm.common_size = 3 * distributed.world_size * max(widths)
    with batch_norm.installed(model) as layers:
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


class Statistics(NamedTuple):
    """Each channel's mean and biased variance over all ranks, and the number of values behind them."""

    mean: Tensor
    var: Tensor
    number: Tensor


class CrossRankBatchNorm(TorchFunctionMode):
    """Intercepts the calls that BatchNorm layers make to `F.batch_norm`.

    Unlike `convert_sync_batchnorm`, this replaces no layer, so a subclass keeps its own `forward`.
    """

    def __init__(self, group: Any = None, collectives: CollectiveLog | None = None) -> None:
        super().__init__()
        self.group: Any = group or dist.group.WORLD
        self.collectives = collectives or CollectiveLog()
        self.common_size = 0  # A smaller tensor is padded to this for its all-reduce.
        self.enabled = True
        self.is_padding = False  # A padding sample must not count in the statistics.
        # While calls are split, these are the layers that last ran on a piece. The others run on the whole batch.
        self.layers_in_pieces: MutableSet[_BatchNorm] | None = None
        self._layer_description = ""  # Of the layer that is running.

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[Self]:
        with ExitStack() as stack:
            for name, layer in _batch_norm_layers(model).items():
                forward = partial(self.run_layer, layer, layer.forward, f"the layer {name} ({type(layer).__name__})")
                stack.enter_context(replacing_forward(layer, forward))
            yield self

    @torch.compiler.disable
    def run_layer(
        self, layer: _BatchNorm, forward: Callable[..., Any], description: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._layer_description = description
        with self if self._spans_ranks(layer) else nullcontext():
            return forward(*args, **kwargs)

    def _spans_ranks(self, layer: _BatchNorm) -> bool:
        in_pieces = self.layers_in_pieces
        if in_pieces is None:
            return self.enabled
        if self.enabled:
            in_pieces.add(layer)
        elif torch._C._current_graph_task_id() < 0:  # Otherwise, activation checkpointing runs the layer again.
            in_pieces.discard(layer)
        return layer in in_pieces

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
        location = user_location()
        self.collectives.record(self._layer_description, location)
        # A GPU's kernels read half precision and compute in float32. On a CPU, the backward pass has no such kernel.
        kernel_input = x.to(_full_precision(x)) if x.is_cpu else x
        with torch.no_grad():
            mean, var, count = statistics = self._global_statistics(kernel_input)
            if running_mean is not None and running_var is not None:
                step = momentum * (count > 1).to(mean.dtype)  # One value has no variance, so these stay as they are.
                running_mean.lerp_(mean, step)
                running_var.lerp_(var * count / (count - 1).clamp(min=1), step)

        description = f"the backward pass of {self._layer_description}"

        def sum_over_ranks(tensor: Tensor) -> Tensor:
            self.collectives.record(description, location)
            return self._all_reduce(tensor)

        return _Normalize.apply(kernel_input, weight, bias, statistics, eps, self.is_padding, sum_over_ranks).to(
            x.dtype
        )

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        total = F.pad(tensor.flatten(), (0, max(0, self.common_size - tensor.numel())))  # This is always a copy.
        self.collectives.gate.enter(note_of("all_reduce", self.group, total))
        dist.all_reduce(total, group=self.group)
        return total[: tensor.numel()].view_as(tensor).detach()

    def _global_statistics(self, x: Tensor) -> Statistics:
        # Each rank fills its own row of a table of zeros, so the all-reduce gathers the rows.
        table = x.new_zeros(3, self.group.size(), x.shape[1], dtype=_full_precision(x))
        means, variances, counts = table
        if x.numel() and not self.is_padding:  # A mask may have selected none of this rank's samples.
            rank = self.group.rank()
            means[rank], variances[rank] = torch.batch_norm_update_stats(x, None, None, 0.0)
            counts[rank].fill_(x.numel() // x.shape[1])
        means, variances, counts = self._all_reduce(table)

        count = counts.sum(0).clamp(min=1)
        mean = (means * counts).sum(0) / count
        var = ((variances + (means - mean).square()) * counts).sum(0) / count
        return Statistics(mean, var, count)


class PerSampleNorm(CrossRankBatchNorm):
    """Replaces BatchNorm in a trial on one rank.

    BatchNorm mixes samples, but that is no fault, because training synchronizes it. Normalizing each sample by
    itself keeps the scale of the activations, and mixes nothing.
    """

    calls = 0

    def batch_norm(self, x: Tensor, *_running: Any, weight: Any, bias: Any, **_kwargs: Any) -> Tensor:  # type: ignore[override]
        self.calls += 1
        return torch.group_norm(x, 1, weight, bias) if x.numel() else x


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics, and backpropagates as if they had been computed from all ranks' inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Statistics,
        eps: float,
        is_padding: bool,
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        mean, var, count = statistics
        ctx.save_for_backward(x, torch.ones_like(mean) if weight is None else weight, mean, var, count)
        ctx.eps = eps
        ctx.is_padding = is_padding
        ctx.sum_over_ranks = sum_over_ranks
        return F.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # grad_x = weight * invstd * (grad - mean(grad) - x_hat * mean(grad * x_hat)), with both means over all ranks.
        # Padding has no part in the means, so it gets only the first term. That is zero in the step's own backward
        # pass, and not in one that the loss takes, which may go on to divide by the gradient's norm.
        # The other two gradients are sums over this rank's samples. DDP adds them up like any other parameter's.
        # A rank joins the all-reduce even if its own x needs no gradient, since that of another rank may.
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
    local_sums = torch.stack([grad_weight, grad_bias])
    sums = ctx.sum_over_ranks(torch.zeros_like(local_sums) if ctx.is_padding else local_sums)
    if not ctx.needs_input_grad[0]:
        return None, grad_weight, grad_bias

    if ctx.is_padding:
        grad_x = (grad * _per_channel(weight * invstd, x)).to(x.dtype)
    elif x.is_cuda:  # This is SyncBatchNorm's kernel, which takes a single pass.
        counts = count[:1].int()
        grad_x = torch.batch_norm_backward_elemt(grad, x, mean, invstd, weight, sums[1], sums[0] / invstd, counts)
    else:
        scale = weight * invstd
        slope, offset = -scale * sums / count
        grad_x = F.batch_norm(x, mean, var, slope, offset, training=False, eps=ctx.eps)
        grad_x.addcmul_(grad, _per_channel(scale, x))
    return grad_x, grad_weight, grad_bias


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The same in plain tensor operations, so that a gradient penalty can backpropagate through it."""
    x, weight, mean, var, count = ctx.saved_tensors
    x = x.to(mean.dtype)
    grad = grad.to(mean.dtype)
    other_axes = [0, *range(2, x.dim())]
    sample_weight = 0 if ctx.is_padding else 1  # Padding stays in the graph, so that its rank joins each all-reduce.

    def mean_over_ranks(local_sums: Tensor) -> Tensor:
        return SumOverRanks.apply(local_sums * sample_weight, ctx.sum_over_ranks) / count

    if torch.is_grad_enabled():  # The saved statistics are constants, so they are computed again from x.
        mean = mean_over_ranks(x.sum(other_axes))
        var = mean_over_ranks((x - _per_channel(mean, x)).square().sum(other_axes))
    invstd = (var + ctx.eps).rsqrt()
    x_hat = (x - _per_channel(mean, x)) * _per_channel(invstd, x)
    grad_weight = (grad * x_hat).sum(other_axes)
    grad_bias = grad.sum(other_axes)

    slope, offset = mean_over_ranks(torch.stack([grad_weight, grad_bias])) * sample_weight
    grad_x = (grad - _per_channel(offset, x) - x_hat * _per_channel(slope, x)) * _per_channel(weight * invstd, x)
    return grad_x, grad_weight, grad_bias


def _full_precision(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts against `x`."""
    return values.view(-1, *[1] * (x.dim() - 2))
