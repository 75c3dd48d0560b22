"""What the zoo's models share."""

import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank.data import Parts
from anyrank.data.scaling import RangeChoice, stored_ranges
from anyrank.inference.masks import overlay
from anyrank.trainers import Cases, Grid, Terms
from anyrank.trainers.errors import RecipeWarning
from anyrank.trainers.options import parse_fold

from .options.base import ImageOptions, ZooOptions

Batch = tuple[Tensor, Tensor]
Facts = dict[str, Any]
StateDict = Mapping[str, Tensor]

MAX_CLASSES_IN_CONFUSION_MATRIX = 40


def reader_kwargs(options: ZooOptions) -> dict[str, Any]:
    """Return the arguments that every reader in `anyrank.data` takes."""
    fold = parse_fold(options.fold) if options.fold else None
    return {
        "val_fraction": options.val_fraction,
        "fold": fold,
        "seed": options.building_seed,
        "group": options.group,
        "table": options.table,
        "skip_bad": options.skip_bad,
    }


def value_ranges(options: ImageOptions, facts: Facts) -> RangeChoice:
    """Return how to scale images that are deeper than 8 bits: as --value-range says, or else as in training."""
    given = options.given_ranges()
    if given is not None:
        return given
    return stored_ranges(facts) if facts else "auto"


def data_fields(data: Parts) -> dict[str, Any]:
    """Return the fields of a recipe that come from its data, and warn of what the reader has remarked."""
    for remark in data.remarks:  # A run shows each of these once, and keeps them in its summary.
        warnings.warn(remark, RecipeWarning, stacklevel=1)
    return {
        "train": data.train,
        "val": data.val,
        "test": data.test,
        "description": data.description,
        "facts": data.facts,
        "skipped": data.skipped,
        "_corrections": data.corrections,
    }


def classification_terms(scores: Tensor, labels: Tensor, training: bool) -> Terms:
    """Return the accuracy. In evaluation, also return what the confusion matrix and `eval --cases` need."""
    predicted = scores.argmax(1)
    terms = {"accuracy": predicted == labels}
    if not training:
        terms |= {"_label": labels, "_predicted": predicted}
    return terms


def draw_confusion_matrix(cases: Cases | None, facts: Facts) -> dict[str, Grid]:
    classes = facts["classes"]
    if not cases or "_label" not in cases.terms or len(classes) > MAX_CLASSES_IN_CONFUSION_MATRIX:
        return {}
    cells = cases.terms["_label"] * len(classes) + cases.terms["_predicted"]
    counts = torch.bincount(cells, minlength=len(classes) ** 2).view(len(classes), -1)
    return {"Confusion: true classes down, predicted across": Grid(counts, classes, classes)}


def file_names(cases: Cases | None, count: int) -> list[str]:
    """Return the names of the pictured samples, without their folders."""
    if cases is None:
        return [""] * count
    return [PurePath(name).name for name in cases.names]


def numbered_classes(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def preview_image(dataset: Any, index: int) -> Tensor:
    """Draw a sample that is an image, with its mask if it has one. A vector is drawn as one row of pixels."""
    image, target = dataset[index]
    if not isinstance(target, Tensor) or target.dim() < 2:
        return as_rgb(image)
    mask = target[0] if target.dim() == 3 else target  # Of several raters, the first is drawn.
    ignore_index = getattr(dataset, "ignore_index", None)
    if ignore_index is None:
        return as_rgb(image, mask)
    is_ignored = mask == ignore_index
    return as_rgb(image, mask).masked_fill(is_ignored, 1)


def as_rgb(image: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return an image in [0, 1] with three channels, and with a tint on each foreground class of `mask`."""
    while image.dim() < 3:
        image = image[None]
    planes = (255 * image.clamp(0, 1)).byte().numpy()
    labels = np.zeros(image.shape[1:], int) if mask is None else mask.numpy()
    pixels = np.array(overlay(planes, labels))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255
