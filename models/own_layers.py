"""Whether a user's network gives the same results if each layer takes all time steps before the next one begins."""

from collections.abc import Callable, Iterable

import snntorch
import torch
from torch import Tensor, nn

from .neurons import coefficients_of, has_plain_dynamics, has_snntorchs_surrogate

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
STATELESS = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.Flatten, nn.Identity, *POOLS)


def layers_of(net: nn.Module) -> list[nn.Module]:
    """Return the layers of nested Sequentials in their order. Dropout that is switched off is left out."""
    if type(net) is nn.Sequential:
        return [layer for child in net for layer in layers_of(child)]
    if type(net) in DROPOUTS and (not net.training or net.p == 0):
        return []
    return [net]


def reason_for_loop(net: nn.Module, frames: Tensor) -> str | None:
    """Return why the network must be called once for each time step, or None if it need not be."""
    layers = layers_of(net)
    for layer in layers:
        reason = _reason_against_layer(layer, is_last=layer is layers[-1], on_cpu=frames.is_cpu)
        if reason:
            return reason
    all_neurons = [layer for layer in layers if isinstance(layer, snntorch.Leaky)]
    if len(set(all_neurons)) < len(all_neurons):
        return "since a layer of neurons is used twice"
    if _is_watched(net, frames):
        return "since layers are hooked or replaced"
    if not _has_batch(layers, frames):
        return "since the frames have no batch"
    tensors = [frames, *net.parameters(), *(neurons.threshold for neurons in all_neurons)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if dtypes not in ({torch.float32}, {torch.float64}):
        return "since the tensors are neither all float32 nor all float64"
    if not (frames.is_cpu or frames.is_cuda):
        return f"since {frames.device.type} has no kernel"
    if any(parameter.device != frames.device for parameter in net.parameters()):
        return "since the frames and the parameters are on different devices"
    if torch.is_autocast_enabled(frames.device.type):
        return "since autocast is on"
    return None


def _reason_against_layer(layer: nn.Module, *, is_last: bool, on_cpu: bool) -> str | None:
    name = type(layer).__name__  # The exact type counts, since a subclass may compute anything.
    if type(layer) is snntorch.Leaky:
        return _reason_against_neurons(layer, is_last=is_last, on_cpu=on_cpu)
    if type(layer) in DROPOUTS:
        return f"since {name} draws new noise at each step"
    if type(layer) in BATCH_NORMS:
        if layer.training or layer.running_mean is None:
            return f"since {name} takes the statistics of each step"
        return None
    mixes_samples = isinstance(layer, nn.Flatten) and layer.start_dim < 1
    if type(layer) not in STATELESS or mixes_samples or getattr(layer, "return_indices", False):
        return f"since the kernels do not cover {name}"
    return None


def _reason_against_neurons(neurons: snntorch.Leaky, *, is_last: bool, on_cpu: bool) -> str | None:
    if not has_plain_dynamics(neurons):
        return (
            "since the kernels do not cover a beta or threshold for each neuron, inhibition, state_quant, "
            "reset_delay=False or a reset mechanism that was changed later"
        )
    factor = neurons.graded_spikes_factor
    if factor.requires_grad or factor.dim() > 0 or factor != 1:
        return "since the kernels do not cover graded spikes"
    if not (coefficients_of(neurons) or (on_cpu and has_snntorchs_surrogate(neurons))):
        return "since the kernels do not cover this surrogate gradient"
    if not is_last and (neurons.output or not neurons.init_hidden):
        return "since neurons before the last layer return their membranes too"
    return None


def _has_batch(layers: Iterable[nn.Module], frames: Tensor) -> bool:
    """torch's convolutions also take a single sample, whose channels must not be mistaken for a batch."""
    for layer in layers:
        if isinstance(layer, nn.Conv1d | nn.Conv2d) and frames.dim() <= layer.weight.dim():
            return False
    return frames.dim() >= 3 and frames.numel() > 0


def _is_watched(net: nn.Module, frames: Tensor) -> bool:
    """Return whether a hook, a replaced method, a tensor subclass or a mode expects to see each call."""
    watchers: list[Callable[..., object] | torch.overrides.TorchFunctionMode] = []
    watchers += torch.overrides._get_current_function_mode_stack()
    for name in HOOKS:
        watchers += getattr(nn.modules.module, f"_global{name}").values()
        for module in net.modules():
            watchers += getattr(module, name).values()
    # Those of anyrank's own that only set or note the precision say that they need not see each call.
    if not all(getattr(watcher, "allows_spiking_kernels", False) for watcher in watchers):
        return True
    for module in net.modules():
        if any(callable(getattr(type(module), name, None)) for name in vars(module)):
            return True
    return type(frames) not in (Tensor, nn.Parameter) or torch.jit.is_tracing()
