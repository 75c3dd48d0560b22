"""A spiking CNN for event cameras, on snnTorch's neurons."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal

import snntorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError
from .neurons import SURROGATE_COEFFICIENTS, fused, fused_works, is_covered, leaky, step_by_step

MAX_DENSITY = 0.6  # If a larger fraction of the cells has events, torch's dense convolutions are faster.

log = logging.getLogger(__name__)


class SpikingCNN(nn.Sequential):
    """For each of `widths`, a convolution, 2x2 pooling and leaky neurons. Then a linear layer of leaky neurons.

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
    ) -> None:
        if backend not in ("auto", "snntorch"):
            raise ModelError(f"There is no backend {backend!r}. Choose auto or snntorch.")
        # A small sensor is padded, so that at least one pixel is left after the last pooling.
        smallest_side = (2 ** len(widths) - 1) * kernel_size + 1
        padded = [max(side, smallest_side) for side in sensor]

        height, width = padded
        in_channels = 2  # There is one channel for each polarity.
        layers: list[nn.Module] = []
        for out_channels in widths:
            layers.append(nn.Conv2d(in_channels, out_channels, kernel_size))
            layers.append(nn.MaxPool2d(2))
            layers.append(leaky(beta, threshold, surrogate, learn_beta))
            in_channels = out_channels
            height = (height - kernel_size + 1) // 2
            width = (width - kernel_size + 1) // 2
        layers.append(nn.Flatten())
        layers.append(nn.Linear(widths[-1] * height * width, classes))
        layers.append(leaky(beta, threshold, surrogate, learn_beta))
        super().__init__(*layers)

        self.sensor = (sensor[0], sensor[1])
        self.padded = padded
        self.last_map = (height, width)
        self.backend = backend
        self._original_layers: list[Any] = list(self)  # This shows later whether a user has replaced a layer.

    def forward(self, recordings: Tensor, steps: int | None = None) -> Tensor:
        """Return the output spikes (time, batch, classes), from event counts (batch, time, 2, height, width).

        With `steps`, `recordings` are lists of events instead: int16 (batch, 5, n), with the rows frame, polarity, y,
        x and count. A count of 0 pads a list, and events outside the sensor or the frames are ignored.
        """
        if steps is None and recordings.shape[2:] != (2, *self.sensor):
            raise ModelError(
                f"Expected (batch, time, 2, {', '.join(map(str, self.sensor))}), not {tuple(recordings.shape)}."
            )
        if steps is not None and (recordings.shape[1:-1] != (5,) or recordings.dtype != torch.int16):
            raise ModelError(f"Expected int16 events (batch, 5, n), not {recordings.dtype} {tuple(recordings.shape)}.")
        implementation = self._choose_implementation(recordings, steps)
        if implementation == "events":
            return self._run_event_kernel(recordings, steps)
        frames = recordings if steps is None else self.frames(recordings, steps)
        integrate = fused if implementation == "triton" else step_by_step
        return self._layer_by_layer(frames, integrate)[-1]

    def spikes(self, frames: Tensor) -> list[Tensor]:
        """Return the spikes of each layer of neurons, with time as the first axis. This always runs snnTorch."""
        return self._layer_by_layer(frames, step_by_step)

    def frames(self, events: Tensor, steps: int) -> Tensor:
        """Turn lists of events into counts (batch, time, 2, height, width)."""
        shape = (steps, 2, *self.sensor)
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
        for index in range(2, len(self), 3):  # Every third layer is a layer of neurons.
            for name, expected in self[index].state_dict(prefix=f"{prefix}{index}.").items():
                loaded = state_dict.setdefault(name, expected)
                must_match = name.endswith(("factor", "mechanism_val"))
                if must_match and loaded.tolist() != expected.tolist():
                    error_messages.append(f"{name} must be {expected.item()}, not {loaded.tolist()}.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.compiler.disable
    def _choose_implementation(self, recordings: Tensor, steps: int | None) -> str:
        reason = self._reason_for_snntorch(recordings, steps)
        if reason:
            log.info("snnTorch's neurons, %s", reason)
            return "snntorch"
        if recordings.is_cuda:
            log.info("a fused Triton kernel for the neurons")
            return "triton"
        log.info("the event-driven kernel, in %s", str(self[0].weight.dtype).removeprefix("torch."))
        return "events"

    def _reason_for_snntorch(self, recordings: Tensor, steps: int | None) -> str | None:
        """Return why the device's kernel cannot be used, or None if it can."""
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
        if steps is None and (recordings.requires_grad or not torch.equal(recordings, recordings.short())):
            return "since the input is not plain counts"

        counts = recordings if steps is None else recordings[:, 4]
        num_frames = len(recordings) * (steps or recordings.shape[1])
        num_cells = num_frames * 2 * self.sensor[0] * self.sensor[1]
        if counts.count_nonzero() > MAX_DENSITY * num_cells:
            return "since the input is dense"
        return None

    @torch.compiler.disable
    def _run_event_kernel(self, recordings: Tensor, steps: int | None) -> Tensor:
        from .kernels.events import Layer, run_layers

        if steps is None:
            steps = recordings.shape[1]
            recordings = _frames_to_events(recordings)

        # The layers come in threes: (convolution, pooling, neurons), and at the end (flatten, linear, neurons).
        convolutions = self._original_layers[:-3:3]
        readout = self._original_layers[-2]
        all_neurons = self._original_layers[2::3]
        layers = []
        for synapses, neurons in zip([*convolutions, readout], all_neurons, strict=True):
            weight = synapses.weight
            if synapses is readout:  # A linear layer is a convolution whose kernel covers the whole map.
                weight = weight.unflatten(1, (-1, *self.last_map))
            layer = Layer(
                weight=weight,
                bias=synapses.bias,
                beta=neurons.beta.clamp(0, 1),
                threshold=float(neurons.threshold),
                surrogate=SURROGATE_COEFFICIENTS[neurons.spike_grad.name],
                pooled=synapses is not readout,
            )
            layers.append(layer)
        spikes = run_layers(recordings, (steps, *self.sensor), self.padded, layers)
        return spikes.flatten(2)

    def _layer_by_layer(
        self, frames: Tensor, integrate: Callable[[snntorch.Leaky, Tensor, int], Tensor]
    ) -> list[Tensor]:
        """Return the spikes of each layer of neurons. `integrate` runs one such layer over all time steps."""
        batch, steps, _, height, width = frames.shape
        if [height, width] != self.padded:
            frames = F.pad(frames, (0, self.padded[1] - width, 0, self.padded[0] - height))

        # Only neurons have a state, so every other layer takes all time steps as one large batch.
        x = frames.permute(1, 0, 3, 4, 2).flatten(0, 1)  # One copy gives (time * batch, height, width, polarity).
        x = x.permute(0, 3, 1, 2)  # The polarity is the channel axis again, in channels_last memory format.
        spikes = []
        for layer in self:
            if isinstance(layer, snntorch.Leaky):
                x = integrate(layer, x, steps)
                spikes.append(x.unflatten(0, (steps, batch)))
            else:
                x = layer(x)
        return spikes


def _frames_to_events(frames: Tensor) -> Tensor:
    """Turn counts (batch, time, 2, height, width) into int16 lists of events (batch, 5, n), padded with zeros."""
    lists = []
    for recording in frames:
        coordinates = recording.nonzero().T
        counts = recording[tuple(coordinates)]
        events = torch.cat([coordinates, counts[None]])
        lists.append(events.T.short())  # pad_sequence pads the first axis.
    return nn.utils.rnn.pad_sequence(lists, batch_first=True).mT
