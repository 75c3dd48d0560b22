"""A spiking CNN for event cameras and still images, on snnTorch's neurons."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import snntorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import event_driven
from .errors import ModelError
from .neurons import Integrate, fused, fused_works, is_covered, layer_by_layer, leaky, step_by_step, with_membranes

MAX_PADDED_SIDE = 1024
POOLS: dict[str, Callable[[], nn.Module]] = {
    "max": partial(nn.MaxPool2d, 2),
    "average": partial(nn.AvgPool2d, 2),
    "max-spikes": partial(nn.MaxPool2d, 2),
    "average-spikes": partial(nn.AvgPool2d, 2),
    "none": nn.Identity,
}

log = logging.getLogger(__name__)


class SpikingCNN(nn.Sequential):
    """For each of `widths`, a convolution, 2x2 pooling and leaky neurons. Then linear layers of leaky neurons:
    one for each of `hidden`, and one for the classes. A `pool` that ends in "-spikes" follows the neurons.

    The layers are numbered as in the usual `nn.Sequential` of snnTorch layers, so the two load each other's
    weights. Unlike that one, this takes whole recordings. Membrane potentials exist only inside `forward`, so
    neither DDP nor the next batch can affect them.

    `backend="auto"` picks the fastest implementation that gives snnTorch's results, and logs its choice.
    `backend="snntorch"` always runs snnTorch's own neurons.
    """

    def __init__(
        self,
        sensor: tuple[int, int] = (34, 34),
        classes: int = 10,
        *,
        widths: Sequence[int] = (12, 32),
        kernel_size: int = 5,
        beta: float = 0.5,
        learn_beta: bool = False,
        threshold: float = 1.0,
        surrogate: str = "atan",
        backend: Literal["auto", "snntorch"] = "auto",
        channels: int = 2,  # An event camera has one channel for each polarity.
        hidden: Sequence[int] = (),
        pool: Literal["max", "average", "max-spikes", "average-spikes", "none"] = "max",
        learn_threshold: bool = False,
        reset: Literal["subtract", "zero", "none"] = "subtract",
        slope: float | None = None,
    ) -> None:
        if backend not in ("auto", "snntorch"):
            raise ModelError(f"There is no backend {backend!r}. Choose auto or snntorch.")
        stride = 1 if pool == "none" else 2
        # A small sensor is padded, so that at least one pixel is left after the last pooling.
        smallest_side = 1
        for _ in widths:
            smallest_side = stride * smallest_side + kernel_size - 1
        if smallest_side > max(MAX_PADDED_SIDE, *sensor):
            raise ModelError(
                f"{len(widths)} convolutions need {smallest_side} pixels a side. Use fewer, or leave out the pooling."
            )
        padded = [max(side, smallest_side) for side in sensor]
        make_neurons = partial(
            leaky, beta, threshold, surrogate, learn_beta, learn_threshold=learn_threshold, reset=reset, slope=slope
        )

        height, width = padded
        in_channels = channels
        layers: list[nn.Module] = []
        for out_channels in widths:
            layers.append(nn.Conv2d(in_channels, out_channels, kernel_size))
            pooling = POOLS[pool]()
            layers += [make_neurons(), pooling] if pool.endswith("-spikes") else [pooling, make_neurons()]
            in_channels = out_channels
            height = (height - kernel_size + 1) // stride
            width = (width - kernel_size + 1) // stride
        layers.append(nn.Flatten())
        in_features = in_channels * height * width
        for out_features in (*hidden, classes):
            layers += [nn.Linear(in_features, out_features), make_neurons()]
            in_features = out_features
        super().__init__(*layers)

        self.channels = channels
        self.pool = pool
        self.sensor = (sensor[0], sensor[1])
        self.padded = padded
        self.backend = backend
        self._original_layers: list[Any] = list(self)  # This shows later whether a user has replaced a layer.

    def forward(self, recordings: Tensor, steps: int | None = None) -> Tensor:
        """Return the output spikes (time, batch, classes), from frames (batch, time, channels, height, width).

        With `steps`, `recordings` are lists of events instead: int16 (batch, 5, n), with the rows frame, polarity, y,
        x and count. A count of 0 pads a list, and events outside the sensor or the frames are ignored.
        """
        implementation = self._choose_implementation(recordings, steps)
        if isinstance(implementation, event_driven.Recordings):
            spikes, _ = self._run_event_kernel(implementation)
            return spikes
        frames = recordings if steps is None else self.frames(recordings, steps)
        return self._layer_by_layer(frames, implementation)[-1]

    def spikes_and_membranes(self, recordings: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        """Like `forward`, but also return the output neurons' membrane potentials (time, batch, classes)."""
        implementation = self._choose_implementation(recordings, steps)
        if isinstance(implementation, event_driven.Recordings):
            return self._run_event_kernel(implementation)
        frames = recordings if steps is None else self.frames(recordings, steps)
        *earlier_layers, output_neurons = self
        currents, _ = layer_by_layer(earlier_layers, self._padded_with_time_first(frames), implementation)
        return with_membranes(output_neurons, currents.flatten(0, 1), frames.shape[1])

    def spikes(self, frames: Tensor) -> list[Tensor]:
        """Return the spikes of each layer of neurons, with time as the first axis. This always runs snnTorch."""
        return self._layer_by_layer(frames, step_by_step)

    def frames(self, events: Tensor, steps: int) -> Tensor:
        """Turn lists of events into counts (batch, time, channels, height, width)."""
        shape = (steps, self.channels, *self.sensor)
        *coordinates, counts = events.long().unbind(1)
        # Find each event's index in the flattened frames. An event outside them is clamped and gets the count 0.
        cells = torch.zeros_like(counts)
        for coordinate, size in zip(coordinates, shape, strict=True):
            cells = cells * size + coordinate.clamp(0, size - 1)
            is_inside = (coordinate >= 0) & (coordinate < size)
            counts = counts * is_inside
        weight = next(self.parameters())  # The frames get the model's dtype and device.
        frames = weight.new_zeros(len(events), *shape)
        frames.flatten(1).scatter_add_(1, cells, counts.to(frames.dtype))
        return frames

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Fill in the neurons' constants if a file lacks them, and reject those of a different kind of neuron."""
        error_messages = args[-1]
        for index, layer in enumerate(self):
            if not isinstance(layer, snntorch.Leaky):
                continue
            for name, expected in layer.state_dict(prefix=f"{prefix}{index}.").items():
                loaded = state_dict.setdefault(name, expected)
                must_match = name.endswith(("factor", "mechanism_val"))
                if must_match and loaded.tolist() != expected.tolist():
                    error_messages.append(f"{name} must be {expected.item()}, not {loaded.tolist()}.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.compiler.disable
    def _choose_implementation(self, recordings: Tensor, steps: int | None) -> Integrate | event_driven.Recordings:
        """Return the function that runs the neurons layer by layer, or else the event-driven kernel's input."""
        if steps is None and recordings.shape[2:] != (self.channels, *self.sensor):
            sides = ", ".join(map(str, (self.channels, *self.sensor)))
            raise ModelError(f"Expected (batch, time, {sides}), not {tuple(recordings.shape)}.")
        if steps is not None and (recordings.shape[1:-1] != (5,) or recordings.dtype != torch.int16):
            raise ModelError(f"Expected int16 events (batch, 5, n), not {recordings.dtype} {tuple(recordings.shape)}.")
        reason = self._reason_for_snntorch(recordings)
        if reason is None and recordings.is_cuda:
            log.info("a fused Triton kernel for the neurons")
            return fused
        if reason is None:
            if steps is None:
                events = event_driven.from_frames(recordings.transpose(0, 1))
            else:
                events = event_driven.from_events(recordings, steps, (self.channels, *self.sensor))
            blocks = self._blocks()
            if blocks and blocks[-1].end == len(self):
                reason = event_driven.reason_against_kernel(blocks, events)
            else:
                reason = "since the kernels do not cover these"
            if reason is None and events is not None:
                log.info("%s", event_driven.describe(blocks))
                return events
        log.info("snnTorch's neurons, %s", reason)
        return step_by_step

    def _reason_for_snntorch(self, recordings: Tensor) -> str | None:
        """Return why no kernel can run these layers on this device, or None if one can."""
        if self.backend == "snntorch":
            return "as asked"
        if not all(is_covered(layer) for layer in self if isinstance(layer, snntorch.Leaky)):
            return "since the kernels do not cover these"
        is_hooked = torch.overrides.has_torch_function([recordings]) or any(layer._forward_hooks for layer in self)
        if is_hooked or self._original_layers != list(self):
            return "since layers are hooked or replaced"
        if recordings.is_cuda:
            if fused_works(recordings.device, self[-1].threshold.dtype):
                return None
            return "since Triton does not work"
        if not recordings.is_cpu:
            return f"since {recordings.device.type} has no kernel"
        return None

    def _blocks(self) -> list[event_driven.Block]:
        return event_driven.find_blocks(list(self), (self.channels, *self.padded))

    @torch.compiler.disable
    def _run_event_kernel(self, recordings: event_driven.Recordings) -> tuple[Tensor, Tensor]:
        return event_driven.run_blocks(self._blocks(), recordings, self.padded)

    def _layer_by_layer(self, frames: Tensor, integrate: Integrate) -> list[Tensor]:
        """Return the spikes of each layer of neurons."""
        _, spikes = layer_by_layer(list(self), self._padded_with_time_first(frames), integrate)
        return spikes

    def _padded_with_time_first(self, frames: Tensor) -> Tensor:
        height, width = frames.shape[3:]
        if [height, width] != self.padded:
            frames = F.pad(frames, (0, self.padded[1] - width, 0, self.padded[0] - height))
        return frames.transpose(0, 1)
