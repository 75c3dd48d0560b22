"""The uVAE: a U-Net with a variational latent, for segmentation."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from anyrank.data import OCCLUSION_NOISE, WARP_NOISE, Parts, load_segmentation, occlude, warp
from anyrank.data.files.pairing import is_mask
from anyrank.data.formats.images import fit, place, read_planes, stem_of
from anyrank.data.formats.masks import paint_mask
from anyrank.inference.inputs import find_images
from anyrank.inference.masks import overlay, postprocess, save_png
from anyrank.inference.request import PredictRequest
from anyrank.inference.trained import Trained
from anyrank.models import UVAE, dice, kl_divergence, predicted_classes, segmentation_loss
from anyrank.trainers import Captioned, Cases, Pictures, Recipe, Terms, rand, randn

from .common import Batch, Facts, StateDict, data_fields, file_names, numbered_classes, reader_kwargs
from .model import ZooModel
from .options import UVAEOptions

# A latent unit is active if its mean varies this much over the images, after Burda et al. 2016.
ACTIVE_VARIANCE = 0.01


def load_data(options: UVAEOptions, facts: Facts) -> Parts:
    return load_segmentation(
        options.data,
        size=options.size,
        margin=options.margin,
        channels=facts["shape"][0] if facts else options.channels,
        classes=facts.get("classes", options.classes),
        equalize=options.equalize,
        **reader_kwargs(options),
    )


def network(options: UVAEOptions, facts: Facts) -> UVAE:
    return UVAE(
        options.size,
        channels=facts["shape"][0],
        classes=len(facts["classes"]),
        width=options.width,
        latent=0 if options.unet_only else options.latent,
        published=options.published,
    )


def recipe(options: UVAEOptions, data: Parts) -> Recipe:
    def augment(batch: Batch, keys: Tensor) -> Batch:
        images, masks = batch
        noise = rand(keys, OCCLUSION_NOISE + WARP_NOISE)
        occlusion_noise, warp_noise = noise.split([OCCLUSION_NOISE, WARP_NOISE], dim=1)
        if options.warp:
            images, masks = warp(images, masks, warp_noise, options.warp)
        return occlude(images, occlusion_noise, options.occlusion), masks

    def loss(model: UVAE, batch: Batch, keys: Tensor) -> Terms:
        images, masks = batch
        noise = randn(keys, model.latent) if model.training else None
        logits, mean, log_var = model(images, noise)
        return {
            "loss": segmentation_loss(logits, masks) + options.beta * kl_divergence(mean, log_var, options.free_nats),
            "dice": dice(logits, masks),
            "kl": kl_divergence(mean, log_var),
            "z": mean,
            "z_squared": mean.square(),
        }

    def metrics(model: UVAE, batch: Batch, keys: Tensor) -> Terms:
        images, masks = batch
        occluded = occlude(images, rand(keys, OCCLUSION_NOISE), probability=1)
        return {"dice_occluded": dice(model(occluded).logits, masks)}

    return Recipe(
        model=network(options, data.facts),
        loss=loss,
        augment=augment if options.occlusion or options.warp else None,
        metrics=metrics,
        summarize=count_active_units,
        pictures=draw_overlays,
        monitor="dice",
        maximize=True,
        **data_fields(data),
    )


def count_active_units(_model: UVAE, means: Terms) -> Terms:
    variance = means["z_squared"] - means["z"].square()
    return {"active_units": (variance > ACTIVE_VARIANCE).sum()}


def draw_overlays(model: UVAE, batch: Batch, cases: Cases | None = None) -> Pictures:
    images, masks = batch
    logits = model(images).logits
    predicted = predicted_classes(logits)
    right = (predicted == masks) & (masks > 0)
    wrong = predicted != masks
    tint = torch.stack([wrong, right, torch.zeros_like(right)], dim=1)
    tinted = 0.65 * images.mean(1, keepdim=True) + 0.35 * tint

    scores = dice(logits, masks).tolist()
    captions = [f"{score:.3f} {name}" for score, name in zip(scores, file_names(cases, len(images)), strict=True)]
    return {"The best and the worst Dice: right in green, wrong in red": Captioned(tinted, captions)}


def predict(trained: Trained[UVAEOptions], request: PredictRequest) -> str:
    """Write a mask for each image, at the image's own size."""
    names = find_images(request.inputs, request, trained.facts["shape"][0], _is_input_image)
    stems = _output_stems(names, request.out)
    kinds = ["mask", "overlay"] if request.overlays else ["mask"]
    request.require_new([Path(f"{stem}_{kind}.png") for stem in stems.values() for kind in kinds])

    for file, stem in tqdm(stems.items(), leave=False, delay=2, disable=None, unit="image"):
        planes = read_planes(file)
        labels = _segment(trained, planes)
        if request.postprocess:
            labels = postprocess(labels, request.postprocess)
        save_png(paint_mask(labels, trained.facts["classes"]), Path(f"{stem}_mask.png"))
        if request.overlays:
            save_png(overlay(planes, labels), Path(f"{stem}_overlay.png"))
    written = "mask(s) and overlay(s)" if request.overlays else "mask(s)"
    return f"Wrote {len(stems)} {written} to {request.out}"


def _is_input_image(file: Path, root: Path) -> bool:
    return not is_mask(file, root) and not file.name.endswith("_overlay.png")


def _output_stems(names: dict[Path, Path], out: Path) -> dict[Path, Path]:
    """Return each image's output path, without a suffix. Only a.png and a.jpg side by side keep theirs."""
    stems = {file: name.with_name(stem_of(name)) for file, name in names.items()}
    counts = Counter(stems.values())
    return {file: out / (stem if counts[stem] == 1 else names[file]) for file, stem in stems.items()}


def _segment(trained: Trained[UVAEOptions], planes: np.ndarray) -> np.ndarray:
    options = trained.options
    resized = fit(planes, options.size, trained.facts["shape"][0], options.equalize, options.margin)
    logits = trained.model(trained.as_input(resized[None] / np.float32(255))).logits
    rows, columns = place(planes.shape[1:], options.size, options.margin)
    logits = F.interpolate(logits[..., rows, columns], planes.shape[1:], mode="bilinear", antialias=True)
    return predicted_classes(logits)[0].byte().cpu().numpy()


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    width, channels, *_ = weights["uEnc11.weight"].shape
    is_published = "revision" not in weights
    options = {
        "width": width,
        "channels": channels,
        "classes": max(2, len(weights["dec12.weight"])),
        "published": is_published,
    }
    if "bot12.weight" not in weights:
        return options | {"unet_only": True}

    # This layer turns a map at 1/16 of the image's size into the mean and the log variance of z.
    outputs, positions, _ = weights["bot12.weight"].shape
    options["latent"] = outputs // 2
    if math.isqrt(positions) ** 2 == positions:
        return options | {"size": 16 * math.isqrt(positions)}
    if positions == 40 * 32:  # This is the authors' size, and their weights expect a margin.
        return options | {"size": "640x512", "margin": 32 if is_published else None}
    return options


def facts_from_weights(options: UVAEOptions, _weights: StateDict) -> Facts:
    return {"shape": [options.channels or 1, *options.size], "classes": numbered_classes(options.classes or 2)}


MODEL = ZooModel(
    options=UVAEOptions,
    load_data=load_data,
    network=network,
    recipe=recipe,
    predict=predict,
    predicts_masks=True,
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
