"""Which layers and inputs suit the event-driven kernel, and how torch's layers are translated for it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import snntorch
import torch
from torch import Tensor, nn

from .neurons import coefficients_of

MAX_DENSITY = 0.6  # If a larger fraction of the cells has events, torch's dense convolutions are faster.
MAX_HIDDEN_WEIGHTS = 50_000  # The event-driven kernel keeps a gradient for each sample, which wide layers make slow.
WEIGHTS_AS_SLOW_AS_A_NEURON = 30
MAX_SIDE = 2**15 - 1  # An event's coordinates are int16.
GRAY_LEVELS = 255


class Recordings(NamedTuple):
    """A batch for the kernel. Its int16 events (batch, 5, n) are listed only once the kernel has been chosen."""

    list_events: Callable[[], Tensor]
    shape: tuple[int, int, int]  # The time steps, the height and the width.
    is_dense: bool
    counts_per_unit: int = 1  # This is 255 for 8-bit images in [0, 1], whose gray levels can serve as counts.


class Pool(NamedTuple):
    kind: Literal["max", "sum", "none"] = "none"
    size: int = 1

    @property
    def divisor(self) -> int:
        """An average is a sum of terms whose weights are divided by this."""
        return self.size**2 if self.kind == "sum" else 1


class Block(NamedTuple):
    """What the kernel runs as one layer: pooling of the incoming spikes, synapses, 2x2 pooling, and neurons."""

    input_pool: Pool
    synapses: nn.Conv2d | nn.Linear
    kernel_size: tuple[int, ...]  # A linear layer is a convolution whose kernel covers the whole map.
    padding: tuple[int, int, int, int]  # Left, right, top and bottom.
    pool: Pool
    neurons: snntorch.Leaky
    num_neurons: int
    end: int  # The index of the first layer after this block.


def from_events(events: Tensor, steps: int, frame_shape: Sequence[int]) -> Recordings:
    num_cells = len(events) * steps * math.prod(frame_shape)
    is_dense = bool(events[:, 4].count_nonzero() > MAX_DENSITY * num_cells)
    return Recordings(lambda: events, (steps, frame_shape[1], frame_shape[2]), is_dense)


def from_frames(frames: Tensor) -> Recordings | None:
    """Return frames (time, batch, channels, height, width) as recordings, or None if they are not plain counts."""
    from .kernels.frames import DenseFrames

    steps, _, channels, height, width = frames.shape
    if frames.requires_grad or max(steps, channels, height, width) > MAX_SIDE:
        return None
    dense = DenseFrames(frames if frames.dtype == torch.float64 else frames.float())
    for counts_per_unit in (1, GRAY_LEVELS):
        num_events = dense.count_events(counts_per_unit)
        if num_events is not None:
            list_events = partial(dense.list_events, counts_per_unit, num_events.max(initial=0))
            is_dense = num_events.sum() > MAX_DENSITY * frames.numel()
            return Recordings(list_events, (steps, height, width), is_dense, counts_per_unit)
    return None


def find_blocks(layers: Sequence[nn.Module], frame_shape: Sequence[int], *, is_flat: bool = False) -> list[Block]:
    """Group as many of the first `layers` into blocks as the kernel covers. The neurons must be plain `Leaky` ones.

    The kernel checks no index. So a layer that does not fit its input ends the blocks, and torch will report it.
    """
    channels, height, width = frame_shape
    blocks: list[Block] = []
    synapses: nn.Conv2d | nn.Linear | None = None
    input_pool = Pool()
    pool = Pool()
    for index, layer in enumerate(layers):
        found_pool = None if is_flat else _as_pool(layer)
        if isinstance(layer, nn.Identity):
            continue
        if isinstance(layer, nn.Flatten) and (layer.start_dim, layer.end_dim) == (1, -1) and synapses is None:
            is_flat = True
        elif found_pool:
            if synapses is None and blocks and input_pool.size == 1:
                input_pool = found_pool
            elif synapses is not None and pool.size == 1 and found_pool.size == 2:
                pool = found_pool
            else:
                break
            height //= found_pool.size
            width //= found_pool.size
        elif isinstance(layer, nn.Conv2d) and synapses is None and not is_flat and _is_plain(layer, channels):
            synapses = layer
            kernel_size = layer.kernel_size
            padding = _padding_of(layer)
            left, right, top, bottom = padding
            channels = layer.out_channels
            height += top + bottom - kernel_size[0] + 1
            width += left + right - kernel_size[1] + 1
        elif isinstance(layer, nn.Linear) and synapses is None and is_flat:
            if layer.in_features != channels * height * width:
                break
            synapses = layer
            kernel_size = (height, width)
            padding = (0, 0, 0, 0)
            channels, height, width = layer.out_features, 1, 1
        elif isinstance(layer, snntorch.Leaky) and synapses is not None and coefficients_of(layer):
            blocks.append(
                Block(input_pool, synapses, kernel_size, padding, pool, layer, channels * height * width, index + 1)
            )
            synapses = None
            input_pool = Pool()
            pool = Pool()
        else:
            break
        if not all(0 < side <= MAX_SIDE for side in (channels, height, width)):
            break
    return blocks


def hidden_weights_worth_keeping(blocks: Sequence[Block]) -> int:
    """Leaving the kernel after the convolutions means writing out their last map of spikes, and its gradient."""
    last_map = next((block.num_neurons for block in reversed(blocks) if isinstance(block.synapses, nn.Conv2d)), 0)
    return max(MAX_HIDDEN_WEIGHTS, min(WEIGHTS_AS_SLOW_AS_A_NEURON * last_map, 10 * MAX_HIDDEN_WEIGHTS))


def has_wide_layers(blocks: Sequence[Block], max_weights: int) -> bool:
    hidden_layers = [block.synapses for block in blocks[:-1] if isinstance(block.synapses, nn.Linear)]
    return sum(layer.weight.numel() for layer in hidden_layers) > max_weights


def reason_against_kernel(
    blocks: Sequence[Block], recordings: Recordings | None, max_weights: int = MAX_HIDDEN_WEIGHTS
) -> str | None:
    """Return why the kernel should not run these blocks, or None if it should."""
    if recordings is None:
        return "since the input is not plain counts"
    if any(block.neurons.threshold < 0 for block in blocks):
        return "since a threshold is negative"
    if has_wide_layers(blocks, max_weights):
        return "since matrix products are faster for such wide linear layers"
    if recordings.is_dense:
        return "since the input is dense"
    return None


def describe(blocks: Sequence[Block]) -> str:
    dtype = str(blocks[-1].synapses.weight.dtype).removeprefix("torch.")
    return f"the event-driven kernel, in {dtype}"


@torch.compiler.disable
def run_blocks(blocks: Sequence[Block], recordings: Recordings, sides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the last block's spikes and membranes, time first. Zeros fill the frames up to the two `sides`."""
    from .kernels.events import Layer, run_layers

    layers: list[Layer] = []
    for block in blocks:
        weight: Tensor = block.synapses.weight
        if isinstance(block.synapses, nn.Linear):
            weight = weight.unflatten(1, (-1, *block.kernel_size))
        divisor = block.input_pool.divisor * block.pool.divisor
        if not layers:
            divisor *= recordings.counts_per_unit
        bias = block.synapses.bias
        surrogate = coefficients_of(block.neurons)
        assert surrogate is not None
        layer = Layer(
            weight=weight / divisor if divisor > 1 else weight,
            bias=weight.new_zeros(len(weight)) if bias is None else bias,
            pool=block.pool.kind,
            beta=block.neurons.beta.clamp(0, 1),
            threshold=block.neurons.threshold,
            reset=block.neurons.reset_mechanism,
            surrogate=surrogate,
            padding=block.padding,
            input_pool=block.input_pool.kind,
            input_pool_size=block.input_pool.size,
        )
        layers.append(layer)
    spikes, membranes = run_layers(recordings.list_events(), recordings.shape, sides, layers)
    if isinstance(blocks[-1].synapses, nn.Linear):
        return spikes.flatten(2), membranes.flatten(2)
    return spikes, membranes


def _as_pool(layer: nn.Module) -> Pool | None:
    """Return the pooling of a layer whose square windows tile the map, and None for any other layer."""
    if not isinstance(layer, nn.MaxPool2d | nn.AvgPool2d):
        return None
    size = _pair(layer.kernel_size)[0]
    is_tiling = _pair(layer.kernel_size) == _pair(layer.stride) == (size, size)
    if not is_tiling or size < 2 or _pair(layer.padding) != (0, 0) or layer.ceil_mode:
        return None
    if isinstance(layer, nn.MaxPool2d):
        return Pool("max", size) if _pair(layer.dilation) == (1, 1) else None
    return Pool("sum", size) if layer.divisor_override is None else None


def _pair(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value, value)


def _is_plain(convolution: nn.Conv2d, channels: int) -> bool:
    return (
        convolution.weight.shape == (convolution.out_channels, channels, *convolution.kernel_size)
        and convolution.groups == 1
        and convolution.stride == (1, 1)
        and convolution.dilation == (1, 1)
        and convolution.padding_mode == "zeros"
        and min(_padding_of(convolution)) >= 0
    )


def _padding_of(convolution: nn.Conv2d) -> tuple[int, int, int, int]:
    if convolution.padding == "valid":
        return 0, 0, 0, 0
    if isinstance(convolution.padding, str):  # For "same" with an even kernel, torch pads more at the end.
        height, width = convolution.kernel_size
        return (width - 1) // 2, width // 2, (height - 1) // 2, height // 2
    rows, columns = convolution.padding
    return columns, columns, rows, rows
