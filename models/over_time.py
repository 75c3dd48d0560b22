"""A user's own network of snnTorch layers, run over all time steps in the fastest way that gives snnTorch's results."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

import snntorch
import torch
from torch import Tensor, nn

from . import event_driven
from .errors import ModelError
from .neurons import fused, fused_on_cpu, fused_on_cpu_with_membranes, fused_works, layer_by_layer, with_membranes
from .own_layers import layers_of, reason_for_loop

Outputs = tuple[Tensor, Tensor | None]  # The network's output, and the membranes of its last neurons.

log = logging.getLogger(__name__)


@overload
def run_over_time(net: nn.Module, frames: Tensor, *, membranes: Literal[False] = False) -> Tensor: ...
@overload
def run_over_time(net: nn.Module, frames: Tensor, *, membranes: Literal[True]) -> tuple[Tensor, Tensor]: ...
def run_over_time(net: nn.Module, frames: Tensor, *, membranes: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """Return the spikes (time, batch, ...) that `net` gives for `frames` (time, batch, ...), starting at rest.

    This replaces `snntorch.utils.reset(net)` and the loop that calls `net` on each frame. With `membranes=True`, it
    returns the spikes and the membrane potentials of the last layer of neurons. It logs which way it runs, and why.
    """
    if frames.dim() < 2 or len(frames) == 0:
        raise ModelError(f"Expected frames (time, batch, ...) with at least one step, not {tuple(frames.shape)}.")
    if membranes and not _neurons_in(net):
        raise ModelError("The network has no snnTorch neurons, so it has no membranes.")
    if not frames.is_floating_point():
        frames = frames.to(next(net.parameters(), torch.zeros(())).dtype)
    spikes, potentials = _run(net, frames, membranes)
    if membranes:
        assert potentials is not None
        return spikes, potentials
    return spikes


@torch.compiler.disable  # Unrolling the loop over time takes minutes to compile and gains little.
def _run(net: nn.Module, frames: Tensor, wants_membranes: bool) -> Outputs:
    reason = reason_for_loop(net, frames)
    if reason is None and frames.is_cuda and not fused_works(frames.device, frames.dtype):
        reason = "since Triton does not work"
    if reason:
        log.info("snnTorch's loop over time, %s", reason)
        return _loop(net, frames, wants_membranes)
    if frames.is_cuda:
        log.info("a fused Triton kernel for the neurons")
        return _batched_over_time(layers_of(net), frames, wants_membranes)
    return _run_on_cpu(layers_of(net), frames, wants_membranes)


def _run_on_cpu(layers: Sequence[nn.Module], frames: Tensor, wants_membranes: bool) -> Outputs:
    """Give the event-driven kernel as many of the first layers as suit it, and batch the others over time."""
    # The features of a vector are the channels of a single pixel.
    maps = frames if frames.dim() == 5 else frames.flatten(2)[..., None, None]
    blocks = []
    if frames.dim() in (3, 5) or (layers and isinstance(layers[0], nn.Flatten)):
        blocks = event_driven.find_blocks(layers, maps.shape[2:], is_flat=frames.dim() == 3)
    why_not_all = "since the event-driven kernel does not cover them"
    max_weights = event_driven.hidden_weights_worth_keeping(blocks)
    if event_driven.has_wide_layers(blocks, max_weights):
        blocks = [block for block in blocks if isinstance(block.synapses, nn.Conv2d)]
        why_not_all = "since matrix products are faster for such wide linear layers"

    recordings = event_driven.from_frames(maps) if blocks else None
    reason = event_driven.reason_against_kernel(blocks, recordings, max_weights) if blocks else why_not_all
    if reason or recordings is None:
        log.info("layers batched over time, %s", reason)
        return _batched_over_time(layers, frames, wants_membranes)

    spikes, membranes = event_driven.run_blocks(blocks, recordings, maps.shape[3:])
    rest = layers[blocks[-1].end :]
    if not rest:
        log.info("%s", event_driven.describe(blocks))
        return spikes, membranes
    log.info("%s, and then the remaining layers batched over time, %s", event_driven.describe(blocks), why_not_all)
    outputs, later_membranes = _batched_over_time(rest, spikes, wants_membranes)
    return outputs, membranes if later_membranes is None else later_membranes


def _batched_over_time(layers: Sequence[nn.Module], frames: Tensor, wants_membranes: bool) -> Outputs:
    integrate = fused if frames.is_cuda else fused_on_cpu
    positions = [index for index, layer in enumerate(layers) if isinstance(layer, snntorch.Leaky)]
    if not wants_membranes or not positions:
        outputs, _ = layer_by_layer(layers, frames, integrate)
        return outputs, None
    last = positions[-1]
    integrate_last = with_membranes if frames.is_cuda else fused_on_cpu_with_membranes
    currents, _ = layer_by_layer(layers[:last], frames, integrate)
    spikes, membranes = integrate_last(layers[last], currents.flatten(0, 1), len(frames))
    outputs, _ = layer_by_layer(layers[last + 1 :], spikes, integrate)
    return outputs, membranes


def _loop(net: nn.Module, frames: Tensor, wants_membranes: bool) -> Outputs:
    """Call the network on each frame, as snnTorch's tutorials do. The neurons begin and end at rest."""
    all_neurons = _neurons_in(net)
    spikes = []
    membranes = []
    with ExitStack() as cleanup:
        for neurons in all_neurons:
            if hasattr(neurons, "reset_mem"):
                neurons.reset_mem()
                cleanup.callback(neurons.reset_mem)  # The membranes would keep the autograd graph alive.
            if frames.dtype == torch.float64:
                cleanup.enter_context(neurons.register_forward_hook(_spikes_in_float64))
        for frame in frames:
            output = net(frame)
            has_states = isinstance(output, tuple)  # With `output=True`, the spikes come first and the membranes last.
            spikes.append(output[0] if has_states else output)
            if wants_membranes:
                membranes.append(output[-1] if has_states else all_neurons[-1].mem)
    return torch.stack(spikes), torch.stack(membranes) if wants_membranes else None


def _spikes_in_float64(_neurons: nn.Module, _inputs: Any, output: Any) -> Any:
    """snnTorch's spikes are always float32, which the next layer of a float64 network would refuse."""
    if isinstance(output, tuple):
        return output[0].double(), *output[1:]
    return output.double()


def _neurons_in(net: nn.Module) -> list[Any]:
    return [module for module in net.modules() if isinstance(module, snntorch.SpikingNeuron)]
