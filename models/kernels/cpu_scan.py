"""Leaky neurons over all time steps in one Numba loop, for dense currents. `scan.py` does the same on a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .event_loops import Array, kernel


def scan(
    currents: Tensor, beta: Tensor, threshold: Tensor, reset: str, surrogate: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """Return the spikes and the membranes of neurons that start at rest, given their `currents` (time, neurons).

    `reset` is snnTorch's reset mechanism. A spike's gradient is p / (1 + a |x| + b x^2) at a distance x from the
    threshold, with `surrogate` = (p, a, b).
    """
    return _Scan.apply(currents.contiguous(), beta, threshold, reset, surrogate)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, currents: Tensor, beta: Tensor, threshold: Tensor, reset: str, surrogate: tuple[float, ...]
    ) -> tuple[Tensor, Tensor]:
        inputs = currents.detach().numpy()
        # The constants have the currents' dtype, so that the loops round as torch does.
        numbers = [beta.item(), threshold.item(), reset == "subtract", reset == "zero", *surrogate, 1]
        ctx.constants = np.array(numbers, inputs.dtype)
        spikes = torch.empty_like(currents)
        membranes = torch.empty_like(currents)
        _forward(inputs, ctx.constants, spikes.numpy(), membranes.numpy())
        ctx.save_for_backward(membranes)
        ctx.set_materialize_grads(False)
        return spikes, membranes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (membranes,) = ctx.saved_tensors
        # An output that the loss does not use gets a single row of zeros, which serves for all steps.
        unused = membranes.new_zeros(1, membranes.shape[1])
        grad_spikes, grad_membranes = ((unused if grad is None else grad).contiguous().numpy() for grad in grad_outputs)
        grad_currents = torch.empty_like(membranes)
        # Each neuron has its own term of the gradients of beta and of the threshold.
        grad_betas = torch.zeros_like(unused[0])
        grad_thresholds = torch.zeros_like(unused[0])
        results = (grad_currents.numpy(), grad_betas.numpy(), grad_thresholds.numpy())
        _backward(membranes.detach().numpy(), ctx.constants, grad_spikes, grad_membranes, *results)
        return grad_currents, grad_betas.sum(), grad_thresholds.sum(), None, None


@kernel
def _forward(currents: Array, constants: Array, spikes: Array, membranes: Array) -> None:
    beta, threshold, subtracts, zeroes, _, _, _, one = constants
    zero = one - one
    at_rest = np.zeros_like(currents[0])
    for t in range(len(currents)):
        previous = membranes[t - 1] if t else at_rest
        for n in range(len(previous)):
            has_fired = one if previous[n] > threshold else zero  # A spike resets the neuron one step later.
            kept = (one - zeroes * has_fired) * previous[n]
            membranes[t, n] = beta * kept + currents[t, n] - subtracts * has_fired * threshold
        for n in range(len(previous)):
            spikes[t, n] = one if membranes[t, n] > threshold else zero


@kernel
def _backward(
    membranes: Array,
    constants: Array,
    grad_spikes: Array,
    grad_membranes: Array,
    grad_currents: Array,
    grad_betas: Array,
    grad_thresholds: Array,
) -> None:
    beta, threshold, subtracts, zeroes, peak, linear, quadratic, one = constants
    zero = one - one
    after_the_end = np.zeros_like(membranes[0])
    for t in range(len(membranes) - 1, -1, -1):
        from_next_step = grad_currents[t + 1] if t + 1 < len(membranes) else after_the_end
        from_spikes = grad_spikes[t % len(grad_spikes)]
        from_membranes = grad_membranes[t % len(grad_membranes)]
        for n in range(len(from_next_step)):
            membrane = membranes[t, n]
            fires = one if membrane > threshold else zero
            grad_kept = (one - zeroes * fires) * from_next_step[n]
            distance = abs(membrane - threshold)
            from_spike = peak * from_spikes[n] / (one + distance * (linear + quadratic * distance))
            grad_betas[n] += grad_kept * membrane
            grad_thresholds[n] -= from_spike + subtracts * fires * from_next_step[n]
            grad_currents[t, n] = beta * grad_kept + from_spike + from_membranes[n]
    if threshold < 0:  # Then even a neuron at rest counts as having fired.
        grad_thresholds -= subtracts * grad_currents[0]
