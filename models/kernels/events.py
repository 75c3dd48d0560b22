"""A whole spiking CNN on the CPU, driven by its events.

Each recording runs through all layers by itself, so that its membranes stay in the CPU's cache. Short recordings
keep them for the backward pass. Long ones are run again, as in activation checkpointing, so that the memory does not
grow with the batch.
The recordings' gradients are added in a fixed order, so the result does not depend on the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .event_loops import (
    ALL_LANES,
    LANES,
    WIDE_LANES,
    Neurons,
    backpropagate,
    backpropagate_to_inputs,
    backpropagate_to_spikes,
    fire,
    pool_spikes,
    sort_by_frame,
)

Shape = tuple[int, int, int]

CACHE_LINE_BYTES = 64
MAX_KEPT_BYTES = 48 * 2**20  # If a batch's membranes take more than this, the backward pass computes them again.


class Layer(NamedTuple):
    """A convolution, 2x2 pooling, and leaky neurons with snnTorch's `reset` mechanism.

    A spike's gradient is p / (1 + a |x| + b x^2) at a distance x from the threshold, with `surrogate` = (p, a, b).
    The threshold must not be negative, or the channels that only pad a vector would fire.
    Any layer but the first may begin by pooling the spikes that it gets, with its `input_pool`.
    """

    weight: Tensor
    bias: Tensor
    pool: Literal["max", "sum", "none"]
    beta: Tensor
    threshold: Tensor
    reset: str
    surrogate: tuple[float, float, float]
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # Left, right, top and bottom.
    input_pool: Literal["max", "sum", "none"] = "none"
    input_pool_size: int = 1


def run_layers(events: Tensor, shape: Shape, padded: Sequence[int], layers: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    """Return the last layer's spikes and its membranes, each (time, batch, channels, height, width).

    `events` is int16 (batch, 5, n), with the rows frame, polarity, y, x and count. Each recording has the `shape`
    (time, height, width). The first layer sees frames that are `padded` to this height and width.
    """
    # Autograd tracks only the tensors that are direct arguments, so the parameters are passed a second time.
    parameters = []
    for layer in layers:
        parameters += [layer.weight, layer.bias, layer.beta, layer.threshold]
    return _Network.apply(events, shape, padded, layers, torch.is_grad_enabled(), *parameters)


class _Network(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        events: Tensor,
        shape: Shape,
        sides: Sequence[int],
        layers: Sequence[Layer],
        may_backward: bool,
        *_parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        packed_layers = []
        for layer in layers:
            packed_layers.append(_PackedLayer(layer, sides))
            sides = packed_layers[-1].output_sides
        ctx.save_for_backward(events)
        ctx.set_materialize_grads(False)
        ctx.shape = shape
        ctx.packed_layers = packed_layers

        recordings = events.contiguous().numpy()
        steps = shape[0]
        last = packed_layers[-1]
        outputs = np.empty((steps, len(recordings), *last.output_sides, last.channels), last.weight.dtype)

        membrane_bytes = len(recordings) * steps * sum(layer.bytes_per_step for layer in packed_layers)
        is_kept = may_backward and membrane_bytes <= MAX_KEPT_BYTES
        ctx.kept = _Activations(packed_layers, shape, recordings, slots=len(recordings)) if is_kept else None

        def run_samples(samples: range) -> None:
            activations = ctx.kept or _Activations(packed_layers, shape, recordings, slots=1)
            workspace = _Workspace(packed_layers, steps)
            for sample in samples:
                membranes = workspace.forward(recordings[sample], activations, slot=sample if is_kept else 0)
                outputs[:, sample] = membranes[..., : last.channels]

        _run_in_threads(run_samples, len(recordings))
        spikes = (outputs > last.neurons.threshold).astype(outputs.dtype)
        return torch.from_numpy(spikes).movedim(-1, 2), torch.from_numpy(outputs).movedim(-1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (events,) = ctx.saved_tensors
        recordings = events.contiguous().numpy()
        last = ctx.packed_layers[-1]
        grad_spikes = _batch_first(grad_outputs[0], last, len(recordings), steps=ctx.shape[0])
        grad_membranes = _batch_first(grad_outputs[1], last, len(recordings), steps=0)
        all_grads = [_PerSampleGrads(layer, len(recordings)) for layer in ctx.packed_layers]

        def run_samples(samples: range) -> None:
            activations = ctx.kept or _Activations(ctx.packed_layers, ctx.shape, recordings, slots=1)
            workspace = _Workspace(ctx.packed_layers, steps=ctx.shape[0])
            for sample in samples:
                slot = sample if ctx.kept else 0
                if not ctx.kept:
                    workspace.forward(recordings[sample], activations, slot)
                workspace.backward(grad_spikes[sample], grad_membranes[sample], activations, slot, all_grads, sample)

        _run_in_threads(run_samples, len(recordings))
        ctx.kept = None  # A second backward pass computes them again.
        grad_parameters: list[Tensor] = []
        for grads in all_grads:
            grad_parameters.extend(grads.totals())
        # A beta or a threshold that was given as an integer cannot take a gradient.
        are_needed = ctx.needs_input_grad[5:]
        needed = [grad if is_needed else None for grad, is_needed in zip(grad_parameters, are_needed, strict=True)]
        return None, None, None, None, None, *needed


class _PackedLayer:
    """A layer's sizes, and its parameters in the memory layout that the loops need."""

    def __init__(self, layer: Layer, input_sides: Sequence[int]) -> None:
        weight = layer.weight.detach()
        self.channels, _, kernel_height, kernel_width = weight.shape
        self.pool = 1 if layer.pool == "none" else 2
        self.takes_max = layer.pool == "max"
        self.input_pool_size = layer.input_pool_size
        self.input_takes_max = layer.input_pool == "max"
        left, right, top, bottom = layer.padding
        self.padding = (top, left)
        height = top + input_sides[0] // self.input_pool_size + bottom
        width = left + input_sides[1] // self.input_pool_size + right
        self.input_shape = (height, width, weight.shape[1])  # This is what the convolution sees.
        self.pools_or_pads_input = self.input_pool_size > 1 or any(layer.padding)
        self.output_sides = ((height - kernel_height + 1) // self.pool, (width - kernel_width + 1) // self.pool)

        # The axes are (input channel, y, x, output channel). The kernel is flipped, so that an event's weights
        # lie in the same order as the sums that they reach.
        self.weight = _pad_and_align(weight.flip(2, 3).permute(1, 2, 3, 0), LANES)
        self.bias = _pad_and_align(layer.bias.detach(), LANES)
        # For the gradient of the input, the axes are (y, output channel, x and input channel).
        kernel_rows = weight.permute(2, 0, 3, 1).flatten(2)
        self.kernel_rows = _pad_and_align(kernel_rows, WIDE_LANES, extra_rows=len(self.bias) - self.channels)

        self.bytes_per_step = math.prod(self.output_sides) * self.bias.nbytes  # Of one recording's membranes.

        scalar_type = self.weight.dtype.type
        peak, linear, quadratic = layer.surrogate
        self.neurons = Neurons(
            beta=scalar_type(float(layer.beta.detach())),
            threshold=scalar_type(float(layer.threshold.detach())),
            subtracts=layer.reset == "subtract",
            zeroes=layer.reset == "zero",
            peak=peak,
            linear=linear,
            quadratic=quadratic,
        )


class _PerSampleGrads:
    """One layer's gradients, kept apart for each recording so that no two threads add to the same array."""

    def __init__(self, layer: _PackedLayer, batch: int) -> None:
        self.channels = layer.channels
        self.weight = _aligned_array((batch, *layer.weight.shape), layer.weight.dtype, zeroed=True)
        self.bias = _aligned_array((batch, *layer.bias.shape), layer.bias.dtype, zeroed=True)
        # These two have one term for each channel.
        self.beta = _aligned_array((batch, *layer.bias.shape), layer.bias.dtype, zeroed=True)
        self.threshold = _aligned_array((batch, *layer.bias.shape), layer.bias.dtype, zeroed=True)

    def totals(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the batch's gradients of weight, bias, beta and threshold, in the layout of torch's parameters."""
        weight = torch.from_numpy(self.weight.sum(0))[..., : self.channels]
        bias = torch.from_numpy(self.bias.sum(0))[: self.channels]
        beta = torch.from_numpy(self.beta.sum(0))[: self.channels]
        threshold = torch.from_numpy(self.threshold.sum(0))[: self.channels]
        return weight.permute(3, 0, 1, 2).flip(2, 3), bias, beta.sum(), threshold.sum()


class _EventLists(NamedTuple):
    """For each slot, rows (channel, y, x, count). Those of frame t run from `starts[t]` to `starts[t + 1]`."""

    rows: np.ndarray
    starts: np.ndarray


class _LayerActivations:
    """What one layer's backward pass needs of its forward pass. Each array has a slot for each recording."""

    def __init__(self, layer: _PackedLayer, steps: int, slots: int) -> None:
        height, width = layer.output_sides
        padded_channels = len(layer.bias)
        # There is an extra step of zeros, since the membranes start at rest.
        self.membranes = _aligned_array((slots, steps + 1, height, width, padded_channels), layer.bias.dtype)
        self.membranes[:, 0] = 0
        # Each channel has one bit, which is set where it won the pooling.
        unpooled_sides = (layer.pool * height, layer.pool * width)
        self.winners = np.empty((slots, steps, *unpooled_sides, padded_channels // LANES), np.uint16)
        if not layer.takes_max:
            self.winners[...] = ALL_LANES
        most_spikes = math.prod(self.membranes.shape[1:])
        self.spikes = _EventLists(np.empty((slots, most_spikes, 4), np.int16), np.zeros((slots, steps + 1), np.int64))


class _Activations:
    def __init__(self, layers: Sequence[_PackedLayer], shape: Shape, recordings: np.ndarray, slots: int) -> None:
        steps, self.height, self.width = shape
        self.layers = [_LayerActivations(layer, steps, slots) for layer in layers]
        most_events = recordings.shape[2]
        events = _EventLists(np.empty((slots, most_events, 4), np.int16), np.empty((slots, steps + 2), np.int64))
        # The first layer's input is the recording. Every other layer's is the spikes of the layer before it.
        self.inputs = [events] + [layer.spikes for layer in self.layers[:-1]]


class _LayerScratch:
    def __init__(self, layer: _PackedLayer, next_layer: _PackedLayer | None, steps: int) -> None:
        height, width = layer.output_sides
        padded_channels = len(layer.bias)
        dtype = layer.bias.dtype
        self.sums = _aligned_array((layer.pool * height, layer.pool * width, padded_channels), dtype)
        # There is an extra step of zeros, since no gradient comes from after the end.
        self.grad_currents = _aligned_array((steps + 1, height, width, padded_channels), dtype)
        self.grad_currents[-1] = 0
        if next_layer is None:
            return
        # These channels are not padded, so that a row of the next layer's kernel covers consecutive values.
        # The last vector then reaches past the end, into the spare values.
        self.grad_next_inputs = _aligned_array((steps, *next_layer.input_shape), dtype, spare=WIDE_LANES)
        self.grad_spikes = self.grad_next_inputs
        if next_layer.pools_or_pads_input:  # Spikes that lie beyond the last whole window keep the gradient 0.
            self.grad_spikes = _aligned_array((steps, height, width, padded_channels), dtype, zeroed=True)


class _Workspace:
    """One thread's arrays, which are reused for each of its recordings."""

    def __init__(self, layers: Sequence[_PackedLayer], steps: int) -> None:
        self.layers = layers
        self.scratch = [
            _LayerScratch(layer, next_layer, steps) for layer, next_layer in zip_longest(layers, layers[1:])
        ]

    def forward(self, recording: np.ndarray, activations: _Activations, slot: int) -> np.ndarray:
        """Fill one slot of `activations`, and return the last layer's membranes."""
        events = activations.inputs[0]
        polarities = len(self.layers[0].weight)
        sort_by_frame(
            recording, activations.height, activations.width, polarities, events.rows[slot], events.starts[slot]
        )
        for depth, layer in enumerate(self.layers):
            inputs = activations.inputs[depth]
            outputs = activations.layers[depth]
            if layer.input_pool_size > 1:
                pool_spikes(
                    activations.layers[depth - 1].membranes[slot],
                    self.layers[depth - 1].neurons.threshold,
                    layer.input_pool_size,
                    layer.input_takes_max,
                    inputs.rows[slot],
                    inputs.starts[slot],
                )
            fire(
                inputs.rows[slot],
                inputs.starts[slot],
                layer.padding,
                layer.weight,
                layer.bias,
                layer.neurons,
                layer.takes_max,
                self.scratch[depth].sums,
                outputs.membranes[slot],
                outputs.winners[slot],
                outputs.spikes.rows[slot],
                outputs.spikes.starts[slot],
            )
        return activations.layers[-1].membranes[slot, 1:]

    def backward(
        self,
        grad_spikes: np.ndarray,
        grad_membranes: np.ndarray,
        activations: _Activations,
        slot: int,
        all_grads: Sequence[_PerSampleGrads],
        sample: int,
    ) -> None:
        """Backpropagate through the recording in one slot of `activations`, and add to this `sample`'s gradients."""
        for depth in reversed(range(len(self.layers))):
            layer = self.layers[depth]
            scratch = self.scratch[depth]
            inputs = activations.inputs[depth]
            outputs = activations.layers[depth]
            grads = all_grads[depth]
            backpropagate(
                inputs.rows[slot],
                inputs.starts[slot],
                layer.padding,
                outputs.membranes[slot],
                outputs.winners[slot],
                layer.neurons,
                grad_spikes,
                grad_membranes,
                scratch.sums,  # The sums are no longer needed, so their array now holds their gradient.
                scratch.grad_currents,
                grads.weight[sample],
                grads.bias[sample],
                grads.beta[sample],
                grads.threshold[sample],
            )
            if depth > 0:
                grad_membranes = grad_membranes[:0]  # Only the last layer's membranes reach the loss directly.
                grad_spikes = self.scratch[depth - 1].grad_spikes
                grad_inputs = self.scratch[depth - 1].grad_next_inputs
                backpropagate_to_inputs(scratch.grad_currents, outputs.winners[slot], layer.kernel_rows, grad_inputs)
                if layer.pools_or_pads_input:
                    backpropagate_to_spikes(
                        grad_inputs,
                        layer.padding,
                        activations.layers[depth - 1].membranes[slot],
                        self.layers[depth - 1].neurons.threshold,
                        layer.input_pool_size,
                        layer.input_takes_max,
                        grad_spikes,
                    )


def _batch_first(grad: Tensor | None, layer: _PackedLayer, batch: int, steps: int) -> np.ndarray:
    """Return an output's gradient with the batch first and the channels last. An unused one is `steps` of zeros."""
    if grad is None:
        return _aligned_array((batch, steps, *layer.output_sides, len(layer.bias)), layer.bias.dtype, zeroed=True)
    result = _aligned_array((batch, len(grad), *layer.output_sides, len(layer.bias)), layer.bias.dtype)
    result[..., layer.channels :] = 0
    torch.from_numpy(result)[..., : layer.channels] = grad.permute(1, 0, 3, 4, 2)
    return result


def _run_in_threads(run_samples: Callable[[range], None], num_samples: int) -> None:
    """Divide the samples among as many threads as torch uses. Numba's own threads would not survive a fork."""
    num_threads = max(1, min(torch.get_num_threads(), num_samples))
    shards = [range(first, num_samples, num_threads) for first in range(num_threads)]
    with ThreadPoolExecutor(num_threads) as pool:
        futures = [pool.submit(run_samples, shard) for shard in shards[1:]]
        run_samples(shards[0])  # The calling thread takes a shard too.
        for future in futures:
            future.result()


def _pad_and_align(values: Tensor, multiple: int, extra_rows: int = 0) -> np.ndarray:
    """Return an aligned copy. Zeros pad its last axis to a `multiple`, and the axis before that by `extra_rows`."""
    extra_columns = -values.shape[-1] % multiple
    # The added axis lets the same call pad a vector.
    padded = F.pad(values[None], (0, extra_columns, 0, extra_rows))[0].numpy()
    result = _aligned_array(padded.shape, padded.dtype)
    result[...] = padded
    return result


def _aligned_array(shape: Sequence[int], dtype: np.dtype, *, zeroed: bool = False, spare: int = 0) -> np.ndarray:
    """Return an array that starts on a cache line, and is followed by `spare` zeros."""
    size = math.prod(shape)
    allocate = np.zeros if zeroed else np.empty
    memory = allocate(size + spare + LANES, dtype)
    bytes_to_skip = -memory.ctypes.data % CACHE_LINE_BYTES
    start = bytes_to_skip // memory.itemsize
    memory[start + size :] = 0
    return memory[start : start + size].reshape(shape)
