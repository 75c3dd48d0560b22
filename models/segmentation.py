"""The loss and the scores of segmentation. Masks hold class indices, and two classes share one logit.

Pixels whose class is `ignore_index` count nowhere. Volumes have three axes in place of height and width.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

VALUES_AT_ONCE = 2**24  # Large masks are worked on in pieces of so many values, which bounds the memory.


def full_precision(x: Tensor) -> Tensor:
    """Undo autocast's half precision, and leave float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def class_log_probabilities(logits: Tensor, dim: int = 1) -> Tensor:
    """This is a log softmax over the classes, in which a single logit stands for two."""
    logits = full_precision(logits)
    if logits.shape[dim] > 1:
        return logits.log_softmax(dim)
    return F.logsigmoid(torch.cat([-logits, logits], dim))


def pixel_losses(logits: Tensor, masks: Tensor, ignore_index: int | None = None) -> Tensor:
    """Return each pixel's cross-entropy, which is 0 where it is ignored."""
    if ignore_index is not None:
        is_ignored = masks == ignore_index
        return pixel_losses(logits, masks.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0)
    logits = full_precision(logits)
    if logits.shape[1] > 1:
        return F.cross_entropy(logits, masks.long(), reduction="none")
    # A mask of 0 and 255 would otherwise train without an error. This check does not synchronize with the device.
    torch._assert_async((masks <= 1).all(), "masks must hold the class indices 0 and 1, not 0 and 255")
    return F.binary_cross_entropy_with_logits(logits[:, 0], masks.to(logits.dtype), reduction="none")


def segmentation_loss(logits: Tensor, masks: Tensor, ignore_index: int | None = None) -> Tensor:
    """Return each image's cross-entropy, averaged over its pixels, given class indices (batch, height, width)."""
    losses = pixel_losses(logits, masks, ignore_index)
    axes = tuple(range(1, masks.dim()))
    if ignore_index is None:
        return losses.mean(axes)
    num_counted = (masks != ignore_index).sum(axes)
    return losses.sum(axes) / num_counted.clamp(min=1)


def soft_dice_loss(logits: Tensor, masks: Tensor, ignore_index: int | None = None) -> Tensor:
    """Return 1 minus each image's Dice of the probabilities, averaged over the foreground classes.

    It is taken for each image alone, and not over the batch, so it does not matter how a batch is split.
    """
    probabilities = class_log_probabilities(logits.contiguous())[:, 1:].exp().flatten(2)
    masks = masks.flatten(1)[:, None]
    if ignore_index is not None:
        probabilities = probabilities * (masks != ignore_index)
    one_hot = masks == torch.arange(1, probabilities.shape[1] + 1, device=masks.device)[:, None]
    intersection = (probabilities * one_hot).sum(2)
    dices = (2 * intersection + 1) / (probabilities.sum(2) + one_hot.sum(2) + 1)  # The 1 is for an absent class.
    return 1 - dices.mean(1)


def predicted_classes(logits: Tensor) -> Tensor:
    """Return each pixel's class index. A single logit stands for two classes."""
    if logits.shape[1] > 1:
        return logits.argmax(1)
    return (logits[:, 0] > 0).long()


def classes_at_size(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize the logits (classes, ...) of one image or volume, and return each pixel's class index as a byte."""

    def resize(planes: Tensor) -> Tensor:
        if planes.shape[1:] == size:
            return planes
        if len(size) == 3:
            return F.interpolate(planes[None], size, mode="trilinear")[0]
        return F.interpolate(planes[None], size, mode="bilinear", antialias=True)[0]

    logits = full_precision(logits).contiguous()
    if len(logits) == 1:
        return (resize(logits)[0] > 0).byte()

    # All classes of a large image would not fit into memory, so only the best so far is kept.
    highest = logits.new_full(size, -math.inf)
    classes = torch.zeros(size, dtype=torch.uint8, device=logits.device)
    classes_at_once = max(1, VALUES_AT_ONCE // math.prod(size))
    for first in range(0, len(logits), classes_at_once):
        values, indices = resize(logits[first : first + classes_at_once]).max(0)
        classes = torch.where(values > highest, indices.byte() + first, classes)
        highest = torch.maximum(highest, values)
    return classes


class Overlaps(NamedTuple):
    """How many pixels have each class: in both the prediction and the mask, and in each. Classes are the last axis.

    As in MONAI, a mask's Dice and IoU are means over the classes that it has, and NaN if it has none. So predicting
    nothing where there is nothing earns no credit.
    """

    intersection: Tensor
    predicted: Tensor
    true: Tensor

    @property
    def union(self) -> Tensor:
        return self.predicted + self.true - self.intersection

    def from_class(self, first: int) -> "Overlaps":
        """With `first=1`, this leaves out the background."""
        return Overlaps(*(counts[..., first:] for counts in self))

    def dice(self) -> Tensor:
        return self._mean_over_classes(2 * self.intersection.double() / (self.predicted + self.true))

    def iou(self) -> Tensor:
        return self._mean_over_classes(self.intersection.double() / self.union)

    def empty_correct(self) -> Tensor:
        """For an empty mask, return 1 if the prediction is empty too, and otherwise 0. Any other mask gets NaN."""
        is_correct = self.predicted.sum(-1) == 0
        return is_correct.double().masked_fill(self.true.sum(-1) > 0, math.nan)

    def _mean_over_classes(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(self.true == 0, math.nan).nanmean(-1)


def count_overlaps(predicted: Tensor, masks: Tensor, classes: int, ignore_index: int | None = None) -> Overlaps:
    """Compare class indices (batch, height, width). The counts are (batch, classes)."""
    batch = len(masks)
    pixels_at_once = max(1, VALUES_AT_ONCE // batch)
    predicted_pieces = predicted.flatten(1).split(pixels_at_once, dim=1)
    true_pieces = masks.flatten(1).split(pixels_at_once, dim=1)

    # Each mask has a confusion matrix. Ignored pixels go to a last row of their own.
    confusion = torch.zeros(batch, (classes + 1) * classes, dtype=torch.int64, device=masks.device)
    for predicted_piece, true_piece in zip(predicted_pieces, true_pieces, strict=True):
        rows = true_piece.long()
        if ignore_index is not None:
            rows = rows.masked_fill(rows == ignore_index, classes)
        cells = rows * classes + predicted_piece
        confusion.scatter_add_(1, cells, cells.new_ones(()).expand_as(cells))
    confusion = confusion.view(batch, classes + 1, classes)[:, :classes]
    return Overlaps(confusion.diagonal(dim1=1, dim2=2), predicted=confusion.sum(1), true=confusion.sum(2))


def dice(logits: Tensor, masks: Tensor, ignore_index: int | None = None, *, include_background: bool = False) -> Tensor:
    """Return each image's Dice score, averaged over the foreground classes that its mask has.

    As in MONAI, an empty mask has no score and gets NaN. Average the scores with `nanmean`.
    """
    overlaps = count_overlaps(predicted_classes(logits), masks, max(logits.shape[1], 2), ignore_index)
    return overlaps.from_class(0 if include_background else 1).dice()


def generalized_energy_distance(
    samples: Tensor, raters: Tensor, classes: int = 2, ignore_index: int | None = None
) -> Tensor:
    """Return each image's squared generalized energy distance: 2 E d(S, Y) - E d(S, S') - E d(Y, Y').

    `samples` S and `raters` Y are (batch, count, height, width). Each mean is over all pairs, a mask with itself
    included. The distance d is 1 - IoU, and 0 between two empty masks. The result is 0 if the samples are the raters'.
    """
    masks = torch.cat([samples, raters.to(samples.dtype)], dim=1).flatten(2)
    if ignore_index is not None:
        is_ignored = (raters == ignore_index).any(1, keepdim=True).flatten(2)
        masks = masks.masked_fill(is_ignored, 0)
    distances = _pairwise_distances(masks, classes)

    count = samples.shape[1]
    between = distances[:, :count, count:].mean((1, 2))
    among_samples = distances[:, :count, :count].mean((1, 2))
    among_raters = distances[:, count:, count:].mean((1, 2))
    return 2 * between - among_samples - among_raters


def _pairwise_distances(masks: Tensor, classes: int) -> Tensor:
    """For `masks` (batch, count, pixels), return 1 - IoU of each pair, averaged over the classes that either has."""
    batch, count, _ = masks.shape
    total = masks.new_zeros(batch, count, count, dtype=torch.float64)
    num_present = torch.zeros_like(total)
    for label in range(1, classes):
        intersection = torch.zeros_like(total)
        for piece in masks.split(max(1, VALUES_AT_ONCE // (batch * count)), dim=2):
            has_label = (piece == label).double()  # Autocast leaves float64 alone, so the counts are exact.
            intersection += has_label @ has_label.mT
        areas = intersection.diagonal(dim1=1, dim2=2)
        union = areas[:, :, None] + areas[:, None, :] - intersection
        total += (union - intersection) / union.clamp(min=1)
        num_present += union > 0
    return total / num_present.clamp(min=1)
