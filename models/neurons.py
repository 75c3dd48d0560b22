"""Layers of snnTorch's leaky neurons, run over time by snnTorch itself or by a fused kernel."""

import logging
import math
from dataclasses import dataclass
from functools import cache

import snntorch
import torch
from snntorch import surrogate as surrogates
from torch import Tensor

# The kernels cover the surrogate gradients of the form 1 / (1 + a |x| + b x^2). These are their (a, b).
SURROGATE_COEFFICIENTS = {"atan": (0.0, math.pi**2), "fast_sigmoid": (50.0, 625.0)}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surrogate:
    """One of snnTorch's surrogate gradients, by name. snnTorch's own are closures, which cannot be pickled."""

    name: str

    def __call__(self, excess: Tensor) -> Tensor:
        make_spike_function = getattr(surrogates, self.name)
        spike_function = make_spike_function()
        return spike_function(excess)


def leaky(beta: float, threshold: float, surrogate: str, learn_beta: bool = False) -> snntorch.Leaky:
    layer = snntorch.Leaky(float(beta), float(threshold), spike_grad=Surrogate(surrogate), learn_beta=learn_beta)
    snntorch.SpikingNeuron.instances.remove(layer)  # This global list would keep the layer alive forever.
    return layer


def is_covered(neurons: snntorch.Leaky) -> bool:
    """Return whether the kernels can compute these neurons, which a user may have replaced or modified."""
    return (
        type(neurons) is snntorch.Leaky
        and isinstance(neurons.spike_grad, Surrogate)
        and neurons.spike_grad.name in SURROGATE_COEFFICIENTS
        and neurons.threshold.dtype in (torch.float32, torch.float64)
        and neurons.beta.dim() == 0
        and neurons.threshold.dim() == 0
        and neurons.reset_mechanism == "subtract"
        and neurons.reset_delay
        and not neurons.threshold.requires_grad
        and not neurons.inhibition
        and not neurons.state_quant
    )


@torch.compiler.disable  # Unrolling the loop over time takes minutes to compile and gains little.
def step_by_step(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Tensor:
    """Return the spikes of neurons that start at rest. `currents` are `steps` batches, concatenated in time order."""
    dtype = neurons.threshold.dtype  # Membranes keep full precision under autocast.
    inputs = currents.to(dtype).chunk(steps)
    membrane = torch.zeros_like(inputs[0])
    spikes = []
    for current in inputs:
        spike, membrane = neurons(current, membrane)
        spikes.append(spike)
    # snnTorch stores these two tensors, which would keep the autograd graph alive.
    neurons.mem = membrane.new_zeros(0)
    neurons.reset = membrane.new_zeros(0)
    return torch.cat(spikes).to(dtype)  # snnTorch's spikes are always float32.


@torch.compiler.disable
def fused(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Tensor:
    """Return the same spikes as `step_by_step`, from one Triton kernel."""
    from .kernels.scan import scan

    # This is the order in which channels_last tensors lie in memory, so the reshape needs no copy.
    channels_last = currents.to(neurons.threshold.dtype).movedim(1, -1)
    currents_per_step = channels_last.reshape(steps, -1)
    surrogate = SURROGATE_COEFFICIENTS[neurons.spike_grad.name]
    spikes = scan(currents_per_step, neurons.beta.clamp(0, 1), neurons.threshold, surrogate)
    return spikes.view(channels_last.shape).movedim(-1, 1)


@cache
def fused_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `fused` gives snnTorch's spikes and gradients. This is checked once, and a failure is logged."""
    steps = 8
    try:
        with torch.inference_mode(False), torch.enable_grad():
            neurons = leaky(0.9, 1.0, "atan", learn_beta=True).to(device, dtype)
            # These currents look random, but leave the random number generator untouched.
            currents = torch.arange(steps * 300, device=device, dtype=dtype).square().sin()
            currents = currents.view(steps, -1).requires_grad_()
            results = []
            for integrate in (step_by_step, fused):
                spikes = integrate(neurons, currents, steps)
                grads = torch.autograd.grad(spikes, (currents, neurons.beta), grad_outputs=currents.detach())
                results.append((spikes, *grads))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    except Exception as error:  # Triton or its C compiler may be missing, the GPU too old, or the result wrong.
        log.warning("The Triton kernel failed its check, so snnTorch's slower neurons run instead: %s", error)
        return False
    return True
