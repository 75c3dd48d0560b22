"""Images and their masks. `files/layouts.py` lists the layouts that a folder may have."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import demo
from .erased_objects import ErasedObjects, find_erased_objects
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.segmentation_files import SegmentationFiles, find_pairs
from .files.sources import locate
from .formats.images import (
    Size,
    decode_image,
    fit,
)
from .formats.mask_encoding import MaskEncoding, class_indices, decode_mask, fit_mask
from .formats.masks import MaskSource, parse_value
from .full_size_masks import FullSizeMasks
from .parts import Parts, Samples, digest
from .scaling import RangeChoice, Scaling, choose_scaling
from .segmentation_survey import Survey, survey_pairs
from .splitter import Splitter
from .splitting import Fold

NEW_DICE = "Dice is now measured against the masks at their own size, and a class that a mask lacks earns nothing."


class MaskedImages(Samples):
    """Pairs of an image in [0, 1] and the class index of each of its pixels.

    A mask is (height, width). With several raters, it is (raters, height, width). The samples of all splits are
    numbered together, and those of this one start at `first_number`.
    """

    def __init__(
        self,
        images: Arrays,
        masks: Sequence[Arrays],
        names: Sequence[str],
        ignore_index: int | None = None,
        first_number: int = 0,
    ) -> None:
        super().__init__(names, digest(images.contents, *(rater.contents for rater in masks)))
        self.images = images
        self.masks = masks
        self.ignore_index = ignore_index
        self.first_number = first_number
        self.gives_numbers = False

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        row = self.rows[index]
        image = torch.tensor(self.images[row]) / 255
        masks = torch.from_numpy(np.stack([rater[row] for rater in self.masks])).squeeze(0)
        if self.gives_numbers:
            return image, masks, torch.tensor(self.first_number + row)
        return image, masks

    def with_numbers(self) -> "MaskedImages":
        """Return the same samples, each with a third item: its number in the `FullSizeMasks`."""
        numbered = copy.copy(self)
        numbered.gives_numbers = True
        return numbered


@dataclass(frozen=True)
class SegmentationParts(Parts):
    encoding: MaskEncoding = field(default_factory=MaskEncoding)
    raters: int = 1
    has_channel_files: bool = False
    full_size_masks: FullSizeMasks = field(kw_only=True)
    has_empty_masks: bool = field(default=False, kw_only=True)
    erased_objects: ErasedObjects | None = field(default=None, kw_only=True)

    @property
    def ignore_index(self) -> int | None:
        return self.encoding.ignore_index

    @property
    def facts(self) -> dict[str, Any]:
        facts = super().facts | self.encoding.facts
        if self.has_channel_files:
            facts["channel_files"] = True
        return facts


def load_segmentation(
    data: str | Path | None,
    *,
    images: str | None = None,
    masks: str | Sequence[str] = (),
    size: Size = (128, 128),
    margin: int | None = None,
    channels: int | None = None,
    classes: int | Sequence[str] | MaskEncoding | None = None,
    ignore_index: int | str | Sequence[int | str] = "auto",
    equalize: bool | None = None,
    value_ranges: RangeChoice = "auto",
    val_fraction: float = 0.2,
    fold: Fold | None = None,
    seed: int = 0,
    group: str | None = None,
    table: str | Path | None = None,
    skip_bad: bool = False,
) -> SegmentationParts:
    """Read a folder, or without `data` the demo set. `channels` and `classes` default to what the data has.

    `images` and `masks` name folders within `data`, and several `masks` are several raters. `classes` is a number, or
    the `classes` or the `encoding` of data that was read before. `ignore_index` is one or several values in the mask
    files, such as 255 or "#000000", or else "auto" or "none". With a `margin`, images keep their aspect ratio and are
    padded. Images that are deeper than 8 bits are scaled by `value_ranges`. By default, only the others are equalized.
    """
    bad_files = BadFiles(skip_bad)
    if isinstance(classes, Sequence):
        classes = MaskEncoding.from_facts({"classes": classes})

    if data is None:
        root = None
        decoded = _make_demo(size, margin, channels or 1, classes, equalize)
    else:
        root = locate(data, {})
        found = find_pairs(root, images, [masks] if isinstance(masks, str) else masks, bad_files)
        survey = survey_pairs(found, channels, classes, parse_ignored(ignore_index), bad_files)
        scaling = choose_scaling(value_ranges, list(found.pairs["train"]), survey.measures)
        decoded = _decode(found, survey, scaling, size, margin, equalize)

    datasets, full_size_masks, survey, scaling, remarks, corrections = decoded
    inputs = {split: dataset.images for split, dataset in datasets.items()}
    splits = Splitter(val_fraction, seed, fold, group, table).split(datasets, inputs, root)
    erased_objects = find_erased_objects(survey.masks_with_objects, size, margin, survey.encoding)
    num_raters = len(datasets["train"].masks)
    name = "demo set of generated chest phantoms" if data is None else data
    description = f"{name}: {survey.channels}x{size[0]}x{size[1]} images{scaling.description}, {survey.encoding}"
    if num_raters > 1:
        description += f", {num_raters} raters"
    return SegmentationParts(
        splits.train,
        splits.val,
        splits.test,
        shape=(survey.channels, *size),
        classes=survey.encoding.classes,
        description=description + splits.description,
        notes=survey.notes | {"masks": str(survey.encoding)},
        skipped=bad_files.causes,
        encoding=survey.encoding,
        raters=num_raters,
        has_channel_files=survey.has_channel_files,
        full_size_masks=full_size_masks,
        has_empty_masks=survey.has_empty_masks,
        erased_objects=erased_objects,
        value_ranges=scaling.ranges,
        remarks=[*remarks, *splits.remarks] + ([str(erased_objects)] if erased_objects else []),
        corrections=[*corrections, *_corrections_of_dice(survey, size, margin), *splits.corrections],
    )


class _Decoded(NamedTuple):
    datasets: dict[str, MaskedImages]
    full_size_masks: FullSizeMasks
    survey: Survey
    scaling: Scaling
    remarks: Sequence[str] = ()
    corrections: Sequence[str] = ()


def _make_demo(
    size: Size, margin: int | None, channels: int, classes: int | MaskEncoding | None, equalize: bool | None
) -> _Decoded:
    num_classes = len(classes.classes) if isinstance(classes, MaskEncoding) else classes or 2
    encoding = MaskEncoding(tuple(range(num_classes))) if num_classes > 2 else MaskEncoding()
    datasets = {}
    all_masks: list[np.ndarray] = []
    for split, (images, masks) in demo.chests(size, num_classes).items():
        pixels = Arrays.of([fit(image[None], size, channels, equalize is not False, margin) for image in images])
        labels = Arrays.of([fit_mask(mask, size, margin, encoding) for mask in masks])
        names = [f"demo {split}[{row}]" for row in range(len(pixels))]
        datasets[split] = MaskedImages(pixels, [labels], names, first_number=len(all_masks))
        all_masks += [class_indices(mask, encoding) for mask in masks]
    return _Decoded(datasets, FullSizeMasks.of(all_masks), Survey(channels, encoding), Scaling())


def _decode(
    found: SegmentationFiles, survey: Survey, scaling: Scaling, size: Size, margin: int | None, equalize: bool | None
) -> _Decoded:
    if equalize is None:
        equalize = not scaling.ranges
    decode = partial(decode_once, size=size, margin=margin)
    datasets = {}
    all_masks: list[Sequence[MaskSource]] = []
    for split, pairs in found.pairs.items():
        pixels = decode(
            list(pairs), decode_image, channels=survey.channels, equalize=equalize, value_ranges=scaling.ranges
        )
        masks_by_rater = zip(*pairs.values(), strict=True)
        raters = [decode(rater, decode_mask, encoding=survey.encoding) for rater in masks_by_rater]
        names = [str(image) for image in pairs]
        datasets[split] = MaskedImages(pixels, raters, names, survey.encoding.ignore_index, len(all_masks))
        all_masks += pairs.values()
    full_size_masks = FullSizeMasks.read(all_masks, survey.encoding)
    remarks = [*found.remarks, *scaling.remarks]
    return _Decoded(datasets, full_size_masks, survey, scaling, remarks, [*found.corrections, *scaling.corrections])


def parse_ignored(ignore_index: int | str | Sequence[int | str]) -> frozenset[int] | None:
    """Return the values to ignore, or None if they are to be found out."""
    words = [ignore_index] if isinstance(ignore_index, int | str) else ignore_index
    if "auto" in words:
        return None
    return frozenset(parse_value(str(word)) for word in words if word != "none")


def _corrections_of_dice(survey: Survey, size: Size, margin: int | None) -> list[str]:
    are_resized = bool(margin) or any(own_size != size for own_size in survey.masks_with_objects.values())
    has_one_object_class = len(survey.encoding.classes) == 2 and survey.encoding.has_background
    return [NEW_DICE] if are_resized or survey.has_empty_masks or not has_one_object_class else []
