"""The spiking CNN, for event cameras and for still images."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank.data import EVENT_NOISE, DataError, Parts, load_events, load_images, perturb_events
from anyrank.data.augment import perturb_images
from anyrank.data.events import (
    Recordings,
    Window,
    binning_kwargs,
    decode_recording,
    padded,
    survey_recordings,
    survey_window,
)
from anyrank.data.folders import NoSamples, files_under
from anyrank.data.formats.event_files import is_recording
from anyrank.inference.classification import classify_images, write_class_scores
from anyrank.inference.inputs import find_inputs
from anyrank.inference.request import PredictRequest
from anyrank.inference.trained import Trained
from anyrank.models import SpikingCNN
from anyrank.models.spike_losses import MEMBRANE_LOSSES, SPIKE_LOSSES, mse_count_loss
from anyrank.trainers import Captioned, Cases, Grid, Pictures, Recipe, Terms, rand, warn

from .common import (
    Batch,
    Facts,
    StateDict,
    classification_terms,
    data_fields,
    draw_confusion_matrix,
    file_names,
    numbered_classes,
    preview_image,
    reader_kwargs,
    value_ranges,
)
from .model import ZooModel
from .options import SNNOptions
from .snn_export import export_nir, export_snntorch

__all__ = ["MODEL", "mse_count_loss"]

RATE_STREAM = 1
RESET_MECHANISMS = ("subtract", "zero", "none")  # In the order in which snnTorch numbers them.


def load_data(options: SNNOptions, facts: Facts) -> Parts:
    if options.coding != "events":
        return load_images(
            options.data,
            size=tuple(facts["shape"][1:]) if facts else options.size,
            channels=facts["shape"][0] if facts else None,
            classes=facts.get("classes"),
            label=options.label,
            value_ranges=value_ranges(options, facts),
            **reader_kwargs(options),
        )
    trained_sensor = tuple(facts["sensor"]) if facts else None
    try:
        return load_events(
            options.data,
            time_steps=options.time_steps,
            start=options.start,
            duration=options.duration,
            sensor=options.sensor or trained_sensor,
            size=options.size,
            classes=facts.get("classes"),
            label=options.label,
            sparse=True,
            **reader_kwargs(options),
        )
    except NoSamples as error:
        raise DataError(f"{error} For still images, pass --coding rate or --coding direct.") from None


def network(options: SNNOptions, facts: Facts) -> SpikingCNN:
    channels, height, width = facts["shape"][-3:]
    return SpikingCNN(
        (height, width),
        classes=len(facts["classes"]),
        channels=channels,
        widths=options.widths,
        hidden=options.hidden,
        kernel_size=options.kernel_size,
        pool=options.pool,
        beta=options.beta,
        learn_beta=options.learn_beta,
        threshold=options.threshold,
        learn_threshold=options.learn_threshold,
        reset=options.reset,
        surrogate=options.surrogate,
        slope=options.slope,
        backend=options.backend,
    )


def encode(images: Tensor, keys: Tensor, options: SNNOptions) -> Tensor:
    """Turn images (batch, channels, height, width) in [0, 1] into a frame for each time step."""
    frames = images[:, None].expand(-1, options.time_steps, -1, -1, -1)
    if options.coding == "direct":
        return frames
    noise = rand(keys, frames.shape[1:], stream=RATE_STREAM)
    return (noise < frames).to(images.dtype)


def run_network(model: Any, inputs: Tensor, keys: Tensor, options: SNNOptions) -> Tensor:
    """Return what the loss looks at, as (time, batch, classes): the output neurons' spikes or their membranes."""
    steps = options.time_steps if options.coding == "events" else None
    if options.coding != "events":
        inputs = encode(inputs, keys, options)
    if options.loss in MEMBRANE_LOSSES:
        _, membranes = model.spikes_and_membranes(inputs, steps)
        return membranes
    return model(inputs, steps)


def class_scores(outputs: Tensor, options: SNNOptions) -> Tensor:
    """A class's score is the share of time steps in which its neuron fires, or what a membrane loss has trained."""
    return outputs.amax(0) if options.loss == "ce_max_membrane" else outputs.mean(0)


def recipe(options: SNNOptions, data: Parts) -> Recipe:
    criterion = (SPIKE_LOSSES | MEMBRANE_LOSSES)[options.loss]
    limits = {name: getattr(options, name) for name in ("shift", "rotate", "zoom", "erase")}

    def augment(batch: Batch, keys: Tensor) -> Batch:
        inputs, labels = batch
        noise = rand(keys, EVENT_NOISE)
        if options.coding == "events":
            return perturb_events(inputs, noise, data.shape[2:], **limits), labels
        return perturb_images(inputs, noise, **limits), labels

    def loss(model: SpikingCNN, batch: Batch, keys: Tensor) -> Terms:
        inputs, labels = batch
        outputs = run_network(model, inputs, keys, options)
        losses = criterion(outputs, labels).view(len(labels), -1).mean(1)
        return {"loss": losses, **classification_terms(class_scores(outputs, options), labels, model.training)}

    return Recipe(
        model=network(options, data.facts),
        loss=loss,
        augment=augment if any(limits.values()) else None,
        pictures=partial(draw, options=options, facts=data.facts),
        monitor="accuracy",
        maximize=True,
        **data_fields(data),
    )


def draw(model: SpikingCNN, batch: Batch, options: SNNOptions, facts: Facts, cases: Cases | None = None) -> Pictures:
    inputs, labels = batch
    classes = facts["classes"]
    time_steps = options.time_steps
    keys = torch.arange(len(inputs), device=inputs.device)
    if options.coding == "events":
        frames = model.frames(inputs, time_steps)
        title = "Early events: on in green, off in red"
        pictures = _draw_early_events(frames)
    else:
        frames = encode(inputs, keys, options)
        title = "The input, averaged over time"
        pictures = frames.mean(1) if model.channels == 3 else frames.mean((1, 2))[:, None]
    spikes_by_layer = model.spikes(frames)
    output_spikes = spikes_by_layer[-1]  # (time, batch, classes)
    predicted = class_scores(run_network(model, inputs, keys, options), options).argmax(1)

    names = file_names(cases, len(frames))
    truths = [f"{name}: {classes[label]}" for name, label in zip(names, labels.tolist(), strict=True)]
    answers = [f"predicts {classes[label]}" for label in predicted.tolist()]
    raster = 0.9 - output_spikes.permute(1, 2, 0)[:, None]
    raster = F.interpolate(raster, (max(len(classes), time_steps), time_steps))
    rates = torch.stack([100 * spikes.flatten(1).mean() for spikes in spikes_by_layer])
    layer_names = [f"layer {number + 1}" for number in range(len(spikes_by_layer))]
    return {
        title: Captioned(pictures, truths),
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
    if not hasattr(dataset, "events"):
        return preview_image(dataset, index)
    frames, _ = Recordings.__getitem__(dataset, index)  # The dataset itself would return a list of events.
    return _draw_early_events(frames[None])[0]


def input_values(inputs: Tensor) -> Tensor:
    """The rows of a list of events are the frame, the polarity, y, x and the number of events there."""
    return inputs if inputs.is_floating_point() else inputs[4]


def predict(trained: Trained[SNNOptions], request: PredictRequest) -> str:
    options = trained.options

    def score(inputs: Tensor) -> Tensor:
        # Every image gets the same key, so its rate code does not depend on which other images were named.
        keys = torch.full((len(inputs),), options.seed, device=inputs.device)
        return class_scores(run_network(trained.model, inputs, keys, options), options)

    if options.coding != "events":
        return classify_images(trained, request, score)

    sensor = options.sensor or tuple(trained.facts["sensor"])
    window = Window(options.start, options.duration) if options.duration else None
    binning = binning_kwargs(options.time_steps, sensor, trained.facts["shape"][2:], window)
    names = find_inputs(request.inputs, lambda root: files_under(root, is_recording))
    survey_recordings(list(names), sensor, request.bad_files)
    if window:
        _, remarks = survey_window(list(names), window, request.bad_files)
        for remark in remarks:
            warn(remark)

    def score_files(files: Sequence[Path]) -> Tensor:
        event_lists = padded([decode_recording(file, **binning).reshape(5, -1) for file in files])
        return score(trained.as_input(event_lists))

    return write_class_scores(trained, request, request.without_bad_files(names), score_files)


def _synapse_weights(weights: StateDict) -> list[Tensor]:
    """Return the weights of a plain `nn.Sequential`'s convolutions and linear layers, in their order."""
    indices = sorted(int(name.removesuffix(".weight")) for name in weights if re.fullmatch(r"\d+\.weight", name))
    return [weights[f"{index}.weight"] for index in indices]


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    """The weights are those of a plain `nn.Sequential`. Its first layer of neurons stands for all."""
    synapses = _synapse_weights(weights)
    options: dict[str, Any] = {
        "widths": [len(weight) for weight in synapses if weight.dim() == 4],
        "hidden": [len(weight) for weight in synapses[:-1] if weight.dim() == 2],
    }
    if synapses[0].dim() == 4:
        options["kernel_size"] = synapses[0].shape[-1]
    neurons = 1 if "1.threshold" in weights else 2  # They come before the pooling, or after it.
    if f"{neurons}.reset_mechanism_val" in weights:
        options["reset"] = RESET_MECHANISMS[int(weights[f"{neurons}.reset_mechanism_val"])]
    for name in ("beta", "threshold"):
        value = weights.get(f"{neurons}.{name}")
        if value is not None and value.numel() == 1:
            options[name] = round(value.item(), 6)
    return options


def facts_from_weights(options: SNNOptions, weights: StateDict) -> Facts:
    first_weight = weights["0.weight" if options.widths else "1.weight"]
    classes = numbered_classes(len(_synapse_weights(weights)[-1]))
    if options.coding != "events":
        size = options.size or (28, 28)
        channels = first_weight.shape[1] if options.widths else first_weight.shape[1] // math.prod(size)
        return {"shape": [channels, *size], "classes": classes}
    sensor = options.sensor or (34, 34)
    return {"shape": [options.time_steps, 2, *(options.size or sensor)], "classes": classes, "sensor": sensor}


MODEL = ZooModel(
    options=SNNOptions,
    load_data=load_data,
    network=network,
    recipe=recipe,
    predict=predict,
    export=export_snntorch,
    export_format="snntorch",
    other_exports={"nir": export_nir},
    export_file_name="snntorch.pt",
    preview=preview,
    input_values=input_values,
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
