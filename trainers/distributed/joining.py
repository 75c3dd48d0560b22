"""Joining the ranks' tensors in a way that autograd can differentiate, to any order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. Every rank uses the sum, so its gradient is the sum of their gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.sum_over_ranks = sum_over_ranks
        return sum_over_ranks(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(grad, ctx.sum_over_ranks), None


def among_zeros(parts: Sequence[tuple[Tensor, int]], length: int, axis: int = 0) -> Tensor:
    """Put each part where it starts along an axis of that length. The parts must be in their order.

    Ranks hold unequal numbers of rows, which an all-gather refuses. A sum of these tensors over the ranks gathers them.
    """
    first, _ = parts[0]

    def zeros(count: int) -> Tensor:
        return first.new_zeros(*first.shape[:axis], count, *first.shape[axis + 1 :])

    chunks = []
    end = 0
    for part, start in parts:
        chunks += [zeros(start - end), part]
        end = start + part.shape[axis]
    return torch.cat([*chunks, zeros(length - end)], axis)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the axes from the one with the longest stride to the one with the shortest."""
    axes = range(tensor.dim())
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return tuple(axes)
    strides = torch.empty_like(tensor).stride()  # This leaves out the gaps of a slice, and the zeros of `expand`.
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))
