"""Layers of snnTorch's leaky neurons, run over time by snnTorch itself or by a fused kernel."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import snntorch
import torch
from snntorch import surrogate as surrogates
from torch import Tensor, nn

STATE_FUNCTIONS = {"subtract": "_base_sub", "zero": "_base_zero", "none": "_base_int"}
# These of snnTorch's surrogates fire above the threshold, and treat each value by itself without any noise.
PLAIN_SURROGATES = ("atan", "fast_sigmoid", "straight_through_estimator", "sigmoid", "triangular", "spike_rate_escape")
# All closures that one function makes share their code, which therefore tells where a closure came from.
SURROGATE_NAMES = {getattr(surrogates, name)().__code__: name for name in PLAIN_SURROGATES}

Integrate = Callable[[snntorch.Leaky, Tensor, int], Tensor]  # It runs a layer of neurons over all time steps.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surrogate:
    """One of snnTorch's surrogate gradients, by name. snnTorch's own are closures, which cannot be pickled."""

    name: str
    slope: float | None = None  # snnTorch calls it alpha for atan. None is snnTorch's default.

    def __call__(self, excess: Tensor) -> Tensor:
        make_spike_function = getattr(surrogates, self.name)
        spike_function = make_spike_function() if self.slope is None else make_spike_function(self.slope)
        return spike_function(excess)

    @property
    def coefficients(self) -> tuple[float, float, float] | None:
        """The kernels cover the gradients of the form p / (1 + a |x| + b x^2). Return (p, a, b), or else None."""
        if self.name == "atan":
            half_alpha = (self.slope or 2.0) / 2
            return half_alpha, 0.0, (math.pi * half_alpha) ** 2
        if self.name == "fast_sigmoid":
            slope = float(self.slope or 25)
            return 1.0, 2 * slope, slope**2
        if self.name == "straight_through_estimator":
            return 1.0, 0.0, 0.0
        return None


def leaky(
    beta: float,
    threshold: float,
    surrogate: str,
    learn_beta: bool = False,
    *,
    learn_threshold: bool = False,
    reset: str = "subtract",
    slope: float | None = None,
) -> snntorch.Leaky:
    layer = snntorch.Leaky(
        float(beta),
        float(threshold),
        spike_grad=Surrogate(surrogate, slope),
        learn_beta=learn_beta,
        learn_threshold=learn_threshold,
        reset_mechanism=reset,
    )
    snntorch.SpikingNeuron.instances.remove(layer)  # This global list would keep the layer alive forever.
    return layer


def coefficients_of(neurons: snntorch.Leaky) -> tuple[float, float, float] | None:
    """Return `Surrogate.coefficients` for a `Surrogate` or one of snnTorch's closures, and otherwise None."""
    if isinstance(neurons.spike_grad, Surrogate):
        return neurons.spike_grad.coefficients
    if not has_snntorchs_surrogate(neurons):
        return None
    name = SURROGATE_NAMES[neurons.spike_grad.__code__]
    slopes = _settings_of(neurons.spike_grad)
    if len(slopes) > 1 or any(slope <= 0 for slope in slopes):
        return None
    return Surrogate(name, *slopes).coefficients


def has_snntorchs_surrogate(neurons: snntorch.Leaky) -> bool:
    """Return whether `spike_grad` is one of the `PLAIN_SURROGATES`, made with plain numbers."""
    function = neurons.spike_grad
    if not isinstance(function, FunctionType) or function.__code__ not in SURROGATE_NAMES:
        return False
    is_snntorchs = function.__globals__.get("__name__") == surrogates.__name__
    return is_snntorchs and all(isinstance(setting, int | float) for setting in _settings_of(function))


def _settings_of(closure: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in closure.__closure__ or ()]


def is_covered(neurons: snntorch.Leaky) -> bool:
    """Return whether the kernels can compute these neurons, which a user may have replaced or modified."""
    return (
        has_plain_dynamics(neurons)
        and coefficients_of(neurons) is not None
        and neurons.threshold.dtype in (torch.float32, torch.float64)
    )


def has_plain_dynamics(neurons: snntorch.Leaky) -> bool:
    """Return whether the membranes follow the equation that the kernels solve."""
    return (
        type(neurons) is snntorch.Leaky
        and neurons.beta.dim() == 0
        and neurons.threshold.dim() == 0
        # Setting `reset_mechanism` on an existing layer does not change what snnTorch computes.
        and neurons.state_function.__name__ == STATE_FUNCTIONS[neurons.reset_mechanism]
        and neurons.reset_delay
        and not neurons.inhibition
        and not neurons.state_quant
    )


def layer_by_layer(layers: Sequence[nn.Module], frames: Tensor, integrate: Integrate) -> tuple[Tensor, list[Tensor]]:
    """Return the output of `layers`, and the spikes of the neurons among them. All tensors are (time, batch, ...)."""
    steps, batch = frames.shape[:2]
    # Only neurons have a state, so every other layer takes all time steps as one large batch.
    if frames.dim() == 5:
        x = frames.movedim(2, -1).contiguous().flatten(0, 1)  # One copy gives (time * batch, height, width, channels).
        x = x.movedim(-1, 1)  # The channels are the second axis again, in channels_last memory format.
    else:
        x = frames.flatten(0, 1)
    spikes = []
    for layer in layers:
        if isinstance(layer, snntorch.Leaky):
            x = integrate(layer, x, steps)
            spikes.append(x.unflatten(0, (steps, batch)))
        else:
            x = layer(x)
    return x.unflatten(0, (steps, batch)), spikes


@torch.compiler.disable  # Unrolling the loop over time takes minutes to compile and gains little.
def step_by_step(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Tensor:
    """Return the spikes of neurons that start at rest. `currents` are `steps` batches, concatenated in time order."""
    spikes = [spike for spike, _ in _run_snntorch(neurons, currents, steps)]
    return torch.cat(spikes).to(_dtype_of(neurons, currents))  # snnTorch's spikes are always float32.


@torch.compiler.disable
def with_membranes(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Like `step_by_step`, but also return the membrane potentials. Both have time as their first axis."""
    spikes, membranes = zip(*_run_snntorch(neurons, currents, steps), strict=True)
    return torch.stack(spikes).to(_dtype_of(neurons, currents)), torch.stack(membranes)


def _dtype_of(neurons: snntorch.Leaky, currents: Tensor) -> torch.dtype:
    """The threshold has the network's dtype, unless it was given as an integer."""
    return neurons.threshold.dtype if neurons.threshold.is_floating_point() else currents.dtype


def _run_snntorch(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each time step's spikes and membranes, so that a caller keeps only what it needs."""
    inputs = currents.to(_dtype_of(neurons, currents)).chunk(steps)  # Membranes keep full precision under autocast.
    membrane = torch.zeros_like(inputs[0])
    for current in inputs:
        if neurons.init_hidden:
            neurons.mem = membrane
            output = neurons(current)
            spike = output[0] if neurons.output else output
            membrane = neurons.mem
        else:
            spike, membrane = neurons(current, membrane)
        yield spike, membrane
    # snnTorch stores these two tensors, which would keep the autograd graph alive.
    neurons.mem = membrane.new_zeros(0)
    neurons.reset = membrane.new_zeros(0)


@torch.compiler.disable
def fused(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Tensor:
    """Return the same spikes as `step_by_step`, from one Triton kernel."""
    from .kernels.scan import scan

    surrogate = coefficients_of(neurons)
    assert surrogate is not None
    # This is the order in which channels_last tensors lie in memory, so the reshape needs no copy.
    channels_last = currents.to(_dtype_of(neurons, currents)).movedim(1, -1)
    currents_per_step = channels_last.reshape(steps, -1)
    beta = neurons.beta.clamp(0, 1).to(channels_last.dtype)
    threshold = neurons.threshold.to(channels_last.dtype)
    spikes = scan(currents_per_step, beta, threshold, neurons.reset_mechanism, surrogate)
    return spikes.view(channels_last.shape).movedim(-1, 1)


def fused_on_cpu(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> Tensor:
    """Return the same spikes as `step_by_step`, from one Numba loop."""
    spikes, _ = fused_on_cpu_with_membranes(neurons, currents, steps)
    return spikes.flatten(0, 1)


def fused_on_cpu_with_membranes(neurons: snntorch.Leaky, currents: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Return the same as `with_membranes`, from one Numba loop."""
    from .kernels.cpu_scan import scan

    surrogate = coefficients_of(neurons)
    channels_last = currents.movedim(1, -1)
    currents_per_step = channels_last.reshape(steps, -1)
    beta = neurons.beta.clamp(0, 1)
    reset = neurons.reset_mechanism
    spikes, membranes = scan(currents_per_step, beta, neurons.threshold, reset, surrogate or (0.0, 0.0, 0.0))
    if surrogate is None:  # The loop does not know this gradient, so snnTorch fires, for all steps at once.
        spikes = neurons.fire(membranes).to(membranes.dtype)
    shape = (steps, -1, *channels_last.shape[1:])
    return spikes.view(shape).movedim(-1, 2), membranes.view(shape).movedim(-1, 2)


@cache
def fused_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `fused` gives snnTorch's spikes and gradients. This is checked once, and a failure is logged."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for reset in ("subtract", "zero"):
                neurons = leaky(0.9, 1.0, "atan", learn_beta=True, learn_threshold=True, reset=reset)
                _compare_fused_with_snntorch(neurons.to(device, dtype))
    except Exception as error:  # Triton or its C compiler may be missing, the GPU too old, or the result wrong.
        log.warning("The Triton kernel failed its check, so snnTorch's slower neurons run instead: %s", error)
        return False
    return True


def _compare_fused_with_snntorch(neurons: snntorch.Leaky) -> None:
    steps = 8
    # These currents look random, but leave the random number generator untouched.
    currents = torch.arange(steps * 300, device=neurons.beta.device, dtype=neurons.beta.dtype).square().sin()
    currents = currents.view(steps, -1).requires_grad_()
    results = []
    for integrate in (step_by_step, fused):
        spikes = integrate(neurons, currents, steps)
        grads = torch.autograd.grad(spikes, (currents, *neurons.parameters()), grad_outputs=currents.detach())
        results.append((spikes, *grads))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
