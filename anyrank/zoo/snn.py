"""The spiking CNN, for event cameras."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import snntorch
import torch
import torch.nn.functional as F
from snntorch import functional as SF
from torch import Tensor, nn

from anyrank.data import EVENT_NOISE, Parts, load_events, perturb_events
from anyrank.data.events import Recordings, decode_recording, padded, survey_recordings
from anyrank.data.files.folders import files_under
from anyrank.data.formats.event_files import is_recording
from anyrank.inference.classification import write_class_scores
from anyrank.inference.exporting import Exported
from anyrank.inference.inputs import find_inputs
from anyrank.inference.request import PredictRequest
from anyrank.inference.trained import Trained
from anyrank.models import SpikingCNN
from anyrank.trainers import Captioned, Cases, Grid, Pictures, Recipe, RunError, Terms, rand
from anyrank.trainers.checkpoint.weights import copy_weights

from .common import (
    Batch,
    Facts,
    StateDict,
    classification_terms,
    data_fields,
    draw_confusion_matrix,
    file_names,
    numbered_classes,
    reader_kwargs,
)
from .model import ZooModel
from .options import SNNOptions

MODULES_PER_BLOCK = 3  # A convolution, a pool and the neurons.


def load_data(options: SNNOptions, facts: Facts) -> Parts:
    trained_sensor = tuple(facts["sensor"]) if facts else None
    return load_events(
        options.data,
        time_steps=options.time_steps,
        sensor=options.sensor or trained_sensor,
        size=options.size,
        classes=facts.get("classes"),
        sparse=True,
        **reader_kwargs(options),
    )


def network(options: SNNOptions, facts: Facts) -> SpikingCNN:
    return SpikingCNN(
        tuple(facts["shape"][2:]),
        classes=len(facts["classes"]),
        widths=options.widths,
        kernel_size=options.kernel_size,
        beta=options.beta,
        learn_beta=options.learn_beta,
        threshold=options.threshold,
        surrogate=options.surrogate,
        backend=options.backend,
    )


def mse_count_loss(spikes: Tensor, labels: Tensor) -> Tensor:
    """The right neuron should fire in 80% of the time steps, and every other in 20%.

    This equals snnTorch's loss of that name, which waits for the GPU to check the labels, and whose float32 targets
    fail in a float64 run on older versions of torch.
    """
    steps, _, classes = spikes.shape
    is_right = labels[:, None] == torch.arange(classes, device=labels.device)
    targets = torch.where(is_right, int(steps * 0.8), int(steps * 0.2))
    counts = spikes.sum(0)
    counts = counts.to(torch.promote_types(counts.dtype, torch.float32))
    return F.mse_loss(counts, targets.to(counts.dtype), reduction="none") / steps


def recipe(options: SNNOptions, data: Parts) -> Recipe:
    if options.loss == "mse_count":
        criterion = mse_count_loss
    else:  # Inductor fails on snnTorch's losses.
        criterion = torch.compiler.disable(SF.ce_count_loss(reduction="none").__call__)
    limits = {name: getattr(options, name) for name in ("shift", "rotate", "zoom", "erase")}

    def augment(batch: Batch, keys: Tensor) -> Batch:
        events, labels = batch
        return perturb_events(events, rand(keys, EVENT_NOISE), data.shape[2:], **limits), labels

    def loss(model: SpikingCNN, batch: Batch) -> Terms:
        events, labels = batch
        spikes = model(events, options.time_steps)
        losses = criterion(spikes, labels).view(len(labels), -1).mean(1)
        return {"loss": losses, **classification_terms(spikes.sum(0), labels, model.training)}

    return Recipe(
        model=network(options, data.facts),
        loss=loss,
        augment=augment if any(limits.values()) else None,
        pictures=partial(draw, facts=data.facts),
        monitor="accuracy",
        maximize=True,
        **data_fields(data),
    )


def draw(model: SpikingCNN, batch: Batch, facts: Facts, cases: Cases | None = None) -> Pictures:
    events, labels = batch
    classes = facts["classes"]
    time_steps = facts["shape"][0]
    frames = model.frames(events, time_steps)
    spikes_by_layer = model.spikes(frames)
    output_spikes = spikes_by_layer[-1]  # (time, batch, classes)

    names = file_names(cases, len(frames))
    truths = [f"{name}: {classes[label]}" for name, label in zip(names, labels.tolist(), strict=True)]
    answers = [f"predicts {classes[label]}" for label in output_spikes.sum(0).argmax(1).tolist()]
    raster = 0.9 - output_spikes.permute(1, 2, 0)[:, None]
    raster = F.interpolate(raster, (max(len(classes), time_steps), time_steps))
    rates = torch.stack([100 * spikes.flatten(1).mean() for spikes in spikes_by_layer])
    layer_names = [f"layer {number + 1}" for number in range(len(spikes_by_layer))]
    return {
        "Early events: on in green, off in red": Captioned(_draw_early_events(frames), truths),
        "Output spike raster: classes down, time across": Captioned(raster, answers),
        "Firing rates": Grid(rates[:, None], layer_names, ["% of time steps"]),
        **draw_confusion_matrix(cases, facts),
    }


def _draw_early_events(frames: Tensor) -> Tensor:
    """Draw the first fifth of each recording (batch, time, 2, height, width). All of it would be a blur."""
    early = frames[:, : max(1, frames.shape[1] // 5)]
    off, on = early.sum(1).unbind(1)
    images = torch.stack([off, on, torch.zeros_like(on)], dim=1)
    brightest = images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1)
    return (images / brightest).sqrt()


def preview(dataset: Any, index: int) -> Tensor:
    frames, _ = Recordings.__getitem__(dataset, index)  # The dataset itself would return a list of events.
    return _draw_early_events(frames[None])[0]


def event_counts(event_list: Tensor) -> Tensor:
    """The rows of a list of events are the frame, the polarity, y, x and the number of events there."""
    return event_list[4]


def predict(trained: Trained[SNNOptions], request: PredictRequest) -> str:
    """A class's score is the share of time steps in which its neuron fires."""
    time_steps = trained.options.time_steps
    sensor = trained.options.sensor or tuple(trained.facts["sensor"])
    decode = partial(decode_recording, steps=time_steps, sensor=sensor, size=trained.facts["shape"][2:])
    names = find_inputs(request.inputs, lambda root: files_under(root, is_recording))
    survey_recordings(list(names), sensor, request.bad_files)

    def firing_rates(files: Sequence[Path]) -> Tensor:
        event_lists = padded([decode(file).reshape(5, -1) for file in files])
        return trained.model(trained.as_input(event_lists), time_steps).mean(0)

    return write_class_scores(trained, request, request.without_bad_files(names), firing_rates)


@torch.no_grad()
def export(trained: Trained[SNNOptions]) -> Exported:
    """Export a state dict for a plain `nn.Sequential` of snnTorch layers, which must give the same spikes."""
    model: Any = trained.model
    plain = nn.Sequential()
    source_lines = []
    for layer in model:
        if isinstance(layer, snntorch.Leaky):
            plain.append(snntorch.Leaky(0.5, init_hidden=True))
            source_lines.append(f"    snntorch.Leaky(beta={layer.beta.item():.4g}, init_hidden=True),")
        else:
            plain.append(layer)
            source_lines.append(f"    nn.{layer},")
    weights = copy_weights(model.state_dict())
    plain.load_state_dict(weights)

    # The plain network does not pad a small sensor, so both get frames of the padded size.
    height, width = model.padded
    model.sensor = (height, width)
    frames = torch.poisson(torch.full((2, 8, 2, height, width), 0.3), torch.Generator().manual_seed(0))
    plain_spikes = torch.stack([plain(frame) for frame in frames.unbind(1)])
    if not torch.equal(plain_spikes.sum(0), model(frames).sum(0)):
        raise RunError("A plain Sequential gives other spikes with these weights, so nothing was written.")

    file = io.BytesIO()
    torch.save(weights, file)
    usage = [f"It takes frames (batch, 2, {height}, {width}), and loads into nn.Sequential(", *source_lines, ")"]
    return Exported(file.getvalue(), "\n".join(usage))


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    """The weights are those of a plain `nn.Sequential`, whose module 0 is a convolution and module 2 neurons."""
    widths: list[int] = []
    while f"{MODULES_PER_BLOCK * len(widths)}.weight" in weights:
        widths.append(len(weights[f"{MODULES_PER_BLOCK * len(widths)}.weight"]))
    options: dict[str, Any] = {"widths": widths, "kernel_size": weights["0.weight"].shape[-1]}
    for name in ("beta", "threshold"):
        value = weights.get(f"2.{name}")
        if value is not None and value.numel() == 1:
            options[name] = round(value.item(), 6)
    return options


def facts_from_weights(options: SNNOptions, weights: StateDict) -> Facts:
    sensor = options.sensor or (34, 34)
    linear_weight = weights[f"{MODULES_PER_BLOCK * len(options.widths) + 1}.weight"]  # It follows nn.Flatten.
    return {
        "shape": [options.time_steps, 2, *(options.size or sensor)],
        "classes": numbered_classes(len(linear_weight)),
        "sensor": sensor,
    }


MODEL = ZooModel(
    options=SNNOptions,
    load_data=load_data,
    network=network,
    recipe=recipe,
    predict=predict,
    export=export,
    export_file_name="snntorch.pt",
    preview=preview,
    input_values=event_counts,
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
