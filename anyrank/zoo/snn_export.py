"""`anyrank export` for the spiking CNN: for snnTorch, or as NIR for neuromorphic hardware."""

import io
import json
from importlib.util import find_spec
from typing import Any

import numpy as np
import snntorch
import torch
from torch import nn

from anyrank.inference.exporting import Exported
from anyrank.inference.trained import Trained
from anyrank.models.neurons import leaky
from anyrank.models.spike_losses import MEMBRANE_LOSSES
from anyrank.trainers import RunError, UsageError
from anyrank.trainers.state.state_dicts import copy_weights

from .options import SNNOptions

# NIR's neurons run in continuous time. One frame lasts this many seconds, which is what snnTorch's importer assumes.
NIR_TIME_STEP = 1e-4
SMALLEST_LEAK = 1e-9  # A beta of 1 would need an infinite time constant. In float32, this leak changes nothing.


@torch.no_grad()
def export_snntorch(trained: Trained[SNNOptions]) -> Exported:
    """Export a state dict for a plain `nn.Sequential` of snnTorch layers, which must give the same spikes."""
    model: Any = trained.model
    plain = nn.Sequential()
    source_lines = []
    reset = trained.options.reset
    reset_text = "" if reset == "subtract" else f'reset_mechanism="{reset}", '
    for layer in model:
        if isinstance(layer, snntorch.Leaky):
            plain.append(snntorch.Leaky(0.5, reset_mechanism=reset, init_hidden=True))
            source_lines.append(f"    snntorch.Leaky(beta={layer.beta.item():.4g}, {reset_text}init_hidden=True),")
        else:
            plain.append(layer)
            source_lines.append(f"    nn.{layer},")
    weights = copy_weights(model.state_dict())
    plain.load_state_dict(weights)

    # The plain network does not pad a small sensor, so both get frames of the padded size.
    height, width = model.padded
    model.sensor = (height, width)
    frames = torch.poisson(torch.full((2, 8, model.channels, height, width), 0.3), torch.Generator().manual_seed(0))
    plain_spikes = torch.stack([plain(frame) for frame in frames.unbind(1)])
    if not torch.equal(plain_spikes.sum(0), model(frames).sum(0)):
        raise RunError("A plain Sequential gives other spikes with these weights, so nothing was written.")

    file = io.BytesIO()
    torch.save(weights, file)
    usage = [
        f"It takes frames (batch, {model.channels}, {height}, {width}), and loads into nn.Sequential(",
        *source_lines,
        ")",
    ]
    return Exported(file.getvalue(), "\n".join(usage))


def export_nir(trained: Trained[SNNOptions]) -> Exported:
    """Export a graph in the Neuromorphic Intermediate Representation."""
    options = trained.options
    _require_nir_can_hold(options)
    if not find_spec("nir"):
        raise UsageError("This format needs the package nir: pip install 'anyrank[nir]'.")
    import nir

    model: Any = trained.model
    shape = (model.channels, *model.padded)
    nodes = []
    x = torch.zeros(1, *shape)  # It is passed through the layers only to learn their shapes.
    for layer in model:
        for part in _in_nirs_terms(layer):
            nodes.append(_nir_node(part, tuple(x.shape[1:])))
            if not isinstance(part, snntorch.Leaky):
                x = part(x)
    graph = nir.NIRGraph.from_list(*nodes)
    graph.metadata = {"dt": NIR_TIME_STEP, "classes": json.dumps(trained.facts["classes"])}

    file = io.BytesIO()
    nir.write(file, graph)
    usage = f"It takes one frame {shape} in each step of dt = {NIR_TIME_STEP:g} s, and gives the classes' spikes."
    if options.loss in MEMBRANE_LOSSES:
        usage += f" --loss {options.loss} has trained the last neurons' potentials, so read those to classify."
    return Exported(file.getvalue(), usage)


def _require_nir_can_hold(options: SNNOptions) -> None:
    lacks = []
    if options.pool == "max" and options.widths:
        lacks.append("max pooling of currents")
    if options.reset != "zero":
        lacks.append(f"neurons with --reset {options.reset}")
    if lacks:
        raise UsageError(
            f"NIR has no {' and no '.join(lacks)}, so this net would give other spikes there. Train one with --nir."
        )


def _in_nirs_terms(layer: nn.Module) -> list[nn.Module]:
    """Return layers that NIR has, and that together do what `layer` does."""
    if isinstance(layer, nn.Identity):
        return []
    if isinstance(layer, nn.MaxPool2d):
        # The maximum of four spikes is 1 if their average is at least 1/4. Neurons without a memory can test for that.
        return [nn.AvgPool2d(2), leaky(beta=0, threshold=1 / 8, surrogate="atan", reset="zero")]
    return [layer]


def _nir_node(layer: Any, input_shape: tuple[int, ...]) -> Any:
    import nir

    if isinstance(layer, nn.AvgPool2d):
        return nir.AvgPool2d(kernel_size=np.array([2, 2]), stride=np.array([2, 2]), padding=np.array([0, 0]))
    if isinstance(layer, nn.Flatten):  # Counted from the end, the axes are right with a batch axis and without one.
        return nir.Flatten({"input": np.array(input_shape)}, start_dim=-len(input_shape))
    if isinstance(layer, snntorch.Leaky):
        # One Euler step of tau dv/dt = -v + r I is v = (1 - dt / tau) v + (r dt / tau) I. It must be v = beta v + I.
        leak = max(1 - layer.beta.clamp(0, 1).item(), SMALLEST_LEAK)
        constants = {"tau": NIR_TIME_STEP / leak, "r": 1 / leak, "v_leak": 0, "v_threshold": layer.threshold.item()}
        return nir.LIF(**{name: np.full(input_shape, value, np.float32) for name, value in constants.items()})

    weight = layer.weight.detach().numpy()
    bias = layer.bias.detach().numpy()
    if isinstance(layer, nn.Linear):
        return nir.Affine(weight, bias)
    return nir.Conv2d(input_shape[1:], weight, stride=1, padding=0, dilation=1, groups=1, bias=bias)
