"""Scores of predicted masks. They are measured against the masks at their own size, as `anyrank predict` writes them.

A batch holds images, their masks at the network's size, and the numbers under which `FullSizeMasks` has those masks.
Its masks are (batch, height, width), or (batch, raters, height, width) if the data has several raters. A volume's
masks have three axes in place of those two.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from anyrank.data.formats.images import place
from anyrank.data.segmentation import SegmentationParts
from anyrank.models import generalized_energy_distance
from anyrank.models.segmentation import Overlaps, classes_at_size, count_overlaps
from anyrank.trainers import Cases, Terms, rand

from .common import file_names
from .options import UVAEOptions

MaskBatch = tuple[Tensor, Tensor, Tensor]

FLIP_STREAM = 1
RATER_STREAM = 2
SUM_AND_COUNT = " sum and count"


def by_rater(masks: Tensor) -> Tensor:
    """Return masks as (batch, raters, height, width), even if there is only one rater."""
    return masks[:, None] if masks.dim() == 3 else masks


def choose_rater(masks: Tensor, keys: Tensor, dims: int = 2) -> Tensor:
    """Return the mask of one random rater for each sample. A mask has `dims` axes."""
    if masks.dim() == dims + 1:
        return masks
    chosen = (rand(keys, stream=RATER_STREAM) * masks.shape[1]).long()
    return masks[torch.arange(len(masks), device=masks.device), chosen]


def restore_mask(logits: Tensor, native: Sequence[int], options: UVAEOptions) -> Tensor:
    """Turn the network's logits (classes, height, width) into the class indices of an image of the `native` size."""
    if options.margin is not None:
        height, width = native
        rows, columns = place((height, width), options.image_size, options.margin)
        logits = logits[:, rows, columns]
    return classes_at_size(logits, tuple(native))


def tint_errors(images: Tensor, masks: Tensor, predicted: Tensor, scores: "MaskScores") -> Tensor:
    """Return the images in RGB, with right foreground in green and all that is wrong in red."""
    right = (predicted == masks) & (masks >= scores.first_class)
    wrong = predicted != masks
    if scores.ignore_index is not None:
        wrong &= masks != scores.ignore_index
    tint = torch.stack([wrong, right, torch.zeros_like(right)], dim=1)
    return 0.65 * images.mean(1, keepdim=True) + 0.35 * tint


def dice_captions(dices: Sequence[float], cases: Cases | None) -> list[str]:
    texts = ["empty" if math.isnan(value) else f"{value:.3f}" for value in dices]
    return [f"{text} {name}" for text, name in zip(texts, file_names(cases, len(dices)), strict=True)]


class MaskScores:
    """Scores one image at a time, so the memory does not grow with the batch. `summarize_scores` ends the work."""

    def __init__(self, options: UVAEOptions, data: SegmentationParts) -> None:
        self.options = options
        self.masks = data.full_size_masks
        self.classes = len(data.classes)
        self.ignore_index = data.ignore_index
        self.first_class = 1 if data.encoding.has_background else 0
        self.has_empty_masks = data.has_empty_masks

    def terms(self, logits: Iterable[Tensor], numbers: Tensor) -> dict[str, Tensor]:
        """Return each image's `dice` and `iou`, and what `empty_correct` and `miou` need."""
        overlaps = self._overlaps(logits, numbers)
        objects = overlaps.from_class(self.first_class)
        terms = _where_defined("dice", objects.dice()) | _where_defined("iou", objects.iou())
        if self.has_empty_masks:
            terms |= _where_defined("empty_correct", objects.empty_correct())
        if self.classes > 2:
            terms["intersection"] = overlaps.intersection.sum(1)
            terms["union"] = overlaps.union.sum(1)
        return terms

    def dice(self, logits: Iterable[Tensor], numbers: Tensor, name: str = "dice") -> dict[str, Tensor]:
        """Return only the Dice's terms, under any `name`."""
        return _where_defined(name, self._overlaps(logits, numbers).from_class(self.first_class).dice())

    def ged(self, sampled_logits: Tensor, numbers: Tensor) -> Tensor:
        """Return each image's generalized energy distance, from logits (batch, samples, classes, height, width)."""
        distances = []
        for its_logits, number in zip(sampled_logits, numbers.tolist(), strict=True):
            raters = torch.from_numpy(self.masks[number]).to(its_logits.device)
            samples = torch.stack([restore_mask(logits, raters.shape[1:], self.options) for logits in its_logits])
            distances.append(generalized_energy_distance(samples[None], raters[None], self.classes, self.ignore_index))
        return torch.cat(distances)

    def _overlaps(self, logits: Iterable[Tensor], numbers: Tensor) -> Overlaps:
        """Return counts of the shape (batch, raters, classes)."""
        counts = []
        for its_logits, number in zip(logits, numbers.tolist(), strict=True):
            raters = torch.from_numpy(self.masks[number]).to(its_logits.device)
            predicted = restore_mask(its_logits, raters.shape[1:], self.options)
            counts.append(count_overlaps(predicted.expand_as(raters), raters, self.classes, self.ignore_index))
        return Overlaps(*map(torch.stack, zip(*counts, strict=True)))


def _where_defined(name: str, scores: Tensor) -> dict[str, Tensor]:
    """Return the terms of `scores` (batch, raters), which are NaN for a mask that has no such score.

    The first term is what `eval --cases` shows. From the second, `summarize_scores` takes the mean without the NaNs.
    """
    values = scores.nanmean(1)
    sum_and_count = torch.stack([values.nan_to_num(0), values.isfinite().double()], dim=1)
    return {name: values, name + SUM_AND_COUNT: sum_and_count}


def summarize_scores(_model: nn.Module, means: Terms) -> Terms:
    """Average each score over the images that have it."""
    scores = {}
    for name, mean in means.items():
        if name.endswith(SUM_AND_COUNT):
            total, count = mean
            scores[name.removesuffix(SUM_AND_COUNT)] = total / count
    if "union" in means:
        # As in VOC, each class has one IoU over all pixels of the split, and `miou` is the mean of those that occur.
        scores["miou"] = (means["intersection"] / means["union"]).nanmean()
    return scores
