"""The uVAE: a U-Net with a variational latent, for segmentation. Its variants have files of their own."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from anyrank.data import OCCLUSION_NOISE, WARP_NOISE, load_segmentation, load_volume_segmentation, occlude, warp
from anyrank.data.augment import mirror
from anyrank.data.formats.mask_encoding import MaskEncoding
from anyrank.data.patches import Patches
from anyrank.data.segmentation import MaskedImages, SegmentationParts
from anyrank.data.volume_segmentation import VolumeSegmentationParts
from anyrank.models import (
    UVAE,
    MaskMixture,
    ProbabilisticUNet,
    dice,
    kl_divergence,
    predicted_classes,
    segmentation_loss,
)
from anyrank.models.uvae import OnePixelBatchNorm
from anyrank.trainers import Captioned, Cases, Pictures, Recipe, Terms, UsageError, rand, randn

from . import uvae_probabilistic, uvae_volumes
from .common import (
    Facts,
    StateDict,
    data_fields,
    numbered_classes,
    preview_image,
    reader_kwargs,
    value_ranges,
)
from .model import ZooModel
from .options import UVAEOptions
from .options.uvae import PATCH_SIDE
from .uvae_predict import predict
from .uvae_scores import (
    FLIP_STREAM,
    MaskBatch,
    MaskScores,
    by_rater,
    choose_rater,
    dice_captions,
    summarize_scores,
    tint_errors,
)

# A latent unit is active if its mean varies this much over the images, after Burda et al. 2016.
ACTIVE_VARIANCE = 0.01
FLIPPED_AXES = {"none": (), "horizontal": (-1,), "both": (-1, -2)}


def load_data(options: UVAEOptions, facts: Facts) -> SegmentationParts:
    data = options.data
    images = options.images
    if images and not data:  # The images' folder then stands for the data.
        data = images
        images = "."
    shared = {
        "images": images,
        "masks": options.masks,
        "channels": facts["shape"][0] if facts else options.channels,
        "classes": MaskEncoding.from_facts(facts) if facts else options.classes,
        "ignore_index": options.ignore_index,
        **reader_kwargs(options),
    }
    if options.has_volumes:
        if not data:
            raise UsageError("The demo set has images, so a --size of three sides needs --data with volumes.")
        return load_volume_segmentation(
            data,
            size=facts["shape"][1:] if facts else options.size,
            shrinks=not facts and options.size == (PATCH_SIDE,) * 3,
            spacing=facts.get("spacing", options.spacing),
            windows=uvae_volumes.windows(options, facts),
            **shared,
        )
    return load_segmentation(
        data,
        size=options.image_size,
        margin=options.margin,
        equalize=options.equalizes(facts),
        value_ranges=value_ranges(options, facts),
        **shared,
    )


def network(options: UVAEOptions, facts: Facts) -> nn.Module:
    kwargs = {
        "channels": facts["shape"][0],
        "classes": len(facts["classes"]),
        "width": options.width,
        "depth": options.depth,
    }
    latent = 0 if options.unet_only else options.latent
    if options.mixture:
        return MaskMixture(masks=options.mixture, **kwargs)
    if options.probabilistic:
        return ProbabilisticUNet(latent=latent, **kwargs)
    if options.has_volumes:
        return UVAE(facts["shape"][1:], latent=latent, spacing=facts["spacing"], **kwargs)
    return UVAE(options.size, latent=latent, published=options.published, **kwargs)


def recipe(options: UVAEOptions, data: SegmentationParts) -> Recipe:
    if data.erased_objects and not options.is_size_chosen:
        raise UsageError(
            f"{data.erased_objects} Pass that, or cut the images into tiles. A smaller --size is taken if you give it."
        )
    scores = MaskScores(options, data)
    model = network(options, data.facts)
    if isinstance(data, VolumeSegmentationParts):
        return Recipe(
            model=model,
            loss=_with_kl_weight(partial(uvae_volumes.loss, options=options, ignore_index=data.ignore_index), options),
            metrics=partial(uvae_volumes.metrics, data=data, scores=scores),
            augment=uvae_volumes.make_augment(options, data),
            summarize=summarize_scores,
            pictures=partial(uvae_volumes.draw_slices, data=data, scores=scores),
            monitor="dice",
            maximize=True,
            **data_fields(data),
        )
    corrections = [*data.corrections, *_prepare_for_single_samples(model, options, data)]
    shared_fields = {
        "model": model,
        "augment": _make_augment(options, data.ignore_index),
        **data_fields(replace(data, corrections=corrections)),
    }
    for split in ("train", "val", "test"):
        if isinstance(shared_fields[split], MaskedImages):
            shared_fields[split] = shared_fields[split].with_numbers()
    if options.probabilistic:
        mixture_loss = partial(uvae_probabilistic.mixture_loss, scores=scores)
        latent_loss = _with_kl_weight(partial(uvae_probabilistic.latent_loss, scores=scores), options)
        return Recipe(
            loss=mixture_loss if options.mixture else latent_loss,
            metrics=partial(uvae_probabilistic.metrics, options=options, scores=scores),
            summarize=summarize_scores,
            pictures=partial(uvae_probabilistic.draw_samples, options=options, scores=scores),
            monitor="ged",
            **shared_fields,
        )

    def loss(model: UVAE, batch: MaskBatch, keys: Tensor, kl_weight: float) -> Terms:
        images, all_masks, numbers = batch
        masks = choose_rater(all_masks, keys)
        noise = randn(keys, model.latent) if model.training else None
        logits, mean, log_var = model(images, noise)
        cross_entropy = segmentation_loss(logits, masks, data.ignore_index)
        terms = {"loss": cross_entropy + kl_weight * kl_divergence(mean, log_var, options.free_nats)}
        if not model.training:
            terms |= scores.terms(logits, numbers)
        elif not data.has_empty_masks:
            # This only shows progress, so it takes the augmented masks at the network's size. Empty masks have no Dice.
            dices = dice(logits, masks, data.ignore_index, include_background=not data.encoding.has_background)
            terms["dice"] = dices.nan_to_num(0)
        terms |= {"kl": kl_divergence(mean, log_var), "z": mean, "z_squared": mean.square()}
        if not model.training and data.raters > 1:
            terms["ged"] = scores.ged(logits[:, None], numbers)
        return terms

    def metrics(model: UVAE, batch: MaskBatch, keys: Tensor) -> Terms:
        images, _, numbers = batch
        occluded = occlude(images, rand(keys, OCCLUSION_NOISE), probability=1)
        return scores.dice(model(occluded).logits, numbers, name="dice_occluded")

    return Recipe(
        loss=_with_kl_weight(loss, options),
        metrics=metrics,
        summarize=summarize,
        pictures=partial(draw_overlays, scores=scores),
        monitor="dice",
        maximize=True,
        **shared_fields,
    )


def _prepare_for_single_samples(model: nn.Module, options: UVAEOptions, data: SegmentationParts) -> list[str]:
    """BatchNorm learns no statistics if it only ever sees one value at a time. Return the run's corrections."""
    layers = [layer for layer in model.modules() if isinstance(layer, OnePixelBatchNorm)]
    passes = options.shards or options.accumulate
    if not layers or min(options.batch_size, len(data.train)) > passes:
        return []
    for layer in layers:
        layer.has_batches = False
    return ["With one sample at a time, the deepest BatchNorm now acts in training as it does in evaluation."]


def _make_augment(options: UVAEOptions, ignore_index: int | None) -> Callable[..., MaskBatch] | None:
    def augment(batch: MaskBatch, keys: Tensor) -> MaskBatch:
        images, masks, numbers = batch
        if not options.mixture:  # A mixture learns from all raters at once.
            masks = choose_rater(masks, keys)
        for axis in FLIPPED_AXES[options.flip]:
            flip_noise = rand(keys, 2, stream=FLIP_STREAM)[:, axis]
            images, masks = mirror(images, masks, flip_noise, axis)

        noise = rand(keys, OCCLUSION_NOISE + WARP_NOISE)
        occlusion_noise, warp_noise = noise.split([OCCLUSION_NOISE, WARP_NOISE], dim=1)
        if options.warp:
            images, masks = warp(images, masks, warp_noise, options.warp, fill=ignore_index or 0)
        if options.occlusion:
            images = occlude(images, occlusion_noise, options.occlusion)
        return images, masks, numbers

    return augment if options.occlusion or options.warp or options.flip != "none" else None


def _with_kl_weight(loss: Callable[..., Terms], options: UVAEOptions) -> Callable[..., Terms]:
    """Give `loss` its `kl_weight`, which is --beta once --kl-warmup is over."""

    def constant_loss(model: Any, batch: MaskBatch, keys: Tensor) -> Terms:
        return loss(model, batch, keys, kl_weight=options.beta)

    def warming_loss(model: Any, batch: MaskBatch, keys: Tensor, step: int) -> Terms:
        return loss(model, batch, keys, kl_weight=options.beta * min(1, step / options.kl_warmup))

    return warming_loss if options.kl_warmup else constant_loss


def summarize(model: UVAE, means: Terms) -> Terms:
    return {**count_active_units(model, means), **summarize_scores(model, means)}


def count_active_units(_model: UVAE, means: Terms) -> Terms:
    variance = means["z_squared"] - means["z"].square()
    return {"active_units": (variance > ACTIVE_VARIANCE).sum()}


def draw_overlays(model: UVAE, batch: MaskBatch, scores: MaskScores, cases: Cases | None = None) -> Pictures:
    images, all_masks, numbers = batch
    logits = model(images).logits
    masks = by_rater(all_masks)[:, 0]  # Of several raters, the first is drawn.
    tinted = tint_errors(images, masks, predicted_classes(logits), scores)
    captions = dice_captions(scores.dice(logits, numbers)["dice"].tolist(), cases)
    return {"The best and the worst Dice: right in green, wrong in red": Captioned(tinted, captions)}


def preview(dataset: Any, index: int) -> Tensor:
    return uvae_volumes.preview(dataset, index) if isinstance(dataset, Patches) else preview_image(dataset, index)


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    width, channels, *kernel = weights["uEnc11.weight"].shape
    if len(kernel) == 3:
        raise UsageError("Weights for volumes do not tell their spacing. Use a run's own file, which stores it.")
    is_published = "revision" not in weights
    options = {
        "width": width,
        "channels": channels,
        "classes": max(2, len(weights["dec12.weight"])),
        "published": is_published,
        "depth": sum(f"uEnc{level}.enc1.weight" in weights for level in range(2, 6)),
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
    preview=preview,
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
