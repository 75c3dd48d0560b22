"""`--model uvae` on volumes: it learns from patches, and is scored on whole scans."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank.data.augment import VOLUME_WARP_NOISE, mirror, warp_volumes
from anyrank.data.formats.masked_scans import Window
from anyrank.data.patches import Patches
from anyrank.data.volume_segmentation import VolumeSegmentationParts
from anyrank.inference.slices import three_slices
from anyrank.models import UVAE, kl_divergence, predicted_classes, segmentation_loss, sliding_window
from anyrank.models.segmentation import soft_dice_loss
from anyrank.trainers import Captioned, Cases, Pictures, Terms, rand, randn

from .common import Facts, as_rgb
from .options import UVAEOptions
from .uvae_scores import FLIP_STREAM, MaskBatch, MaskScores, choose_rater, dice_captions, tint_errors

FLIPPED_AXES = {"none": (), "horizontal": (-3,), "both": (-3, -2, -1)}  # The first runs from left to right.


def windows(options: UVAEOptions, facts: Facts) -> Sequence[Window] | None:
    """Return how to scale each channel: as --value-range says, or else as in training. None leaves it to the data."""
    given = options.given_ranges()
    if given is not None:
        return list(given or [None]) * (facts["shape"][0] if facts else 1)
    return [window and tuple(window) for window in facts["windows"]] if facts else None


def segment(model: Any, scan: np.ndarray) -> Tensor:
    """Return the logits of a whole scan (channels, x, y, z), which is at the network's spacing."""
    weight = next(model.parameters())
    volume = torch.tensor(scan).to(weight.device, weight.dtype)
    return sliding_window(lambda patches: model(patches).logits, volume, model.size)


def loss(
    model: UVAE, batch: MaskBatch, keys: Tensor, *, kl_weight: float, options: UVAEOptions, ignore_index: int | None
) -> Terms:
    """Foreground is rare in a volume, so the cross-entropy alone would be slow to find it. The Dice loss is not."""
    patches, all_masks, _ = batch
    masks = choose_rater(all_masks, keys, dims=3)
    logits, mean, log_var = model(patches, randn(keys, model.latent) if model.training and model.latent else None)
    losses = segmentation_loss(logits, masks, ignore_index) + soft_dice_loss(logits, masks, ignore_index)
    if not model.latent:
        return {"loss": losses}
    return {
        "loss": losses + kl_weight * kl_divergence(mean, log_var, options.free_nats),
        "kl": kl_divergence(mean, log_var),
    }


def metrics(model: UVAE, batch: MaskBatch, *, data: VolumeSegmentationParts, scores: MaskScores) -> Terms:
    _, _, numbers = batch
    return scores.terms(_segment_each(model, data, numbers), numbers)


def _segment_each(model: UVAE, data: VolumeSegmentationParts, numbers: Tensor) -> Iterator[Tensor]:
    """Only one scan's logits are in memory at a time."""
    for number in numbers.tolist():
        yield segment(model, data.scans.scan(number))


def make_augment(options: UVAEOptions, data: VolumeSegmentationParts) -> Callable[..., MaskBatch] | None:
    def augment(batch: MaskBatch, keys: Tensor) -> MaskBatch:
        patches, masks, numbers = batch
        masks = choose_rater(masks, keys, dims=3)
        for axis in FLIPPED_AXES[options.flip]:
            patches, masks = mirror(patches, masks, rand(keys, 3, stream=FLIP_STREAM)[:, axis], axis)
        if options.warp:
            noise = rand(keys, VOLUME_WARP_NOISE)
            patches, masks = warp_volumes(patches, masks, noise, options.warp, data.spacing, data.ignore_index or 0)
        return patches, masks, numbers

    return augment if options.warp or options.flip != "none" else None


def draw_slices(
    model: UVAE, batch: MaskBatch, *, data: VolumeSegmentationParts, scores: MaskScores, cases: Cases | None = None
) -> Pictures:
    _, _, numbers = batch
    tiles = []
    dices = []
    for number, logits in zip(numbers.tolist(), _segment_each(model, data, numbers), strict=True):
        dices += scores.dice([logits], torch.tensor([number]))["dice"].tolist()
        predicted = predicted_classes(logits[None])[0].byte().cpu().numpy()
        mask = data.scans.mask(number)  # Of several raters, the first is drawn.
        planes = three_slices(data.scans.scan(number), [mask, predicted], data.spacing, data.ignore_index)
        image, true_plane, predicted_plane = torch.from_numpy(np.stack(planes))[:, None]
        tiles.append(tint_errors(image[None] / 255, true_plane, predicted_plane, scores))
    title = "The best and the worst Dice, from the side, the front and above: right in green, wrong in red"
    return {title: Captioned(torch.cat(tiles), dice_captions(dices, cases))}


def preview(patches: Patches, index: int) -> Tensor:
    number = patches.rows[index]
    scans = patches.scans
    image, mask = three_slices(scans.scan(number), [scans.mask(number)], scans.spacing, patches.ignore_index)
    is_ignored = torch.from_numpy(mask == patches.ignore_index)
    return as_rgb(torch.from_numpy(image / 255), torch.from_numpy(mask)).masked_fill(is_ignored, 1)
