"""Images and their masks. `files/layouts.py` lists the layouts that a folder may have."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import demo
from .erased_objects import ErasedObjects, find_erased_objects
from .errors import DataError
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.segmentation_files import Pairs, SegmentationFiles, find_pairs
from .files.sources import locate
from .formats.class_tables import ClassTable
from .formats.images import (
    ChannelFiles,
    ImageSource,
    Size,
    decode_image,
    describe_images,
    fit,
    measure_image,
    misfit,
    most_channels,
)
from .formats.mask_encoding import MaskEncoding, choose_mask_encoding, class_indices, decode_mask, fit_mask
from .formats.masks import MaskSource, MaskSummary, format_value, parse_value, summarize_mask
from .full_size_masks import FullSizeMasks
from .parts import Parts, Samples, digest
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
    equalize: bool = True,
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
    padded.
    """
    bad_files = BadFiles(skip_bad)
    if isinstance(classes, Sequence):
        classes = MaskEncoding.from_facts({"classes": classes})

    datasets = {}
    first_number = 0
    erased_objects = None
    if data is None:
        channels = channels or 1
        num_classes = len(classes.classes) if isinstance(classes, MaskEncoding) else classes or 2
        encoding = MaskEncoding(tuple(range(num_classes))) if num_classes > 2 else MaskEncoding()
        survey = _Survey(channels, encoding)
        chests = demo.chests(size, num_classes)
        for split, (demo_images, demo_masks) in chests.items():
            pixels = Arrays.of([fit(image[None], size, channels, equalize, margin) for image in demo_images])
            labels = Arrays.of([fit_mask(mask, size, margin, encoding) for mask in demo_masks])
            names = [f"demo {split}[{row}]" for row in range(len(pixels))]
            datasets[split] = MaskedImages(pixels, [labels], names, first_number=first_number)
            first_number += len(names)
        all_masks = [mask for _, demo_masks in chests.values() for mask in demo_masks]
        full_size_masks = FullSizeMasks.of([class_indices(mask, encoding) for mask in all_masks])
    else:
        found = find_pairs(locate(data, {}), images, [masks] if isinstance(masks, str) else masks, bad_files)
        survey = _survey(found, channels, classes, _parse_ignored(ignore_index), bad_files)
        decode = partial(decode_once, size=size, margin=margin)
        for split, pairs in found.pairs.items():
            pixels = decode(list(pairs), decode_image, channels=survey.channels, equalize=equalize)
            masks_by_rater = zip(*pairs.values(), strict=True)
            raters = [decode(rater, decode_mask, encoding=survey.encoding) for rater in masks_by_rater]
            names = [str(image) for image in pairs]
            datasets[split] = MaskedImages(pixels, raters, names, survey.encoding.ignore_index, first_number)
            first_number += len(names)
        masks_by_sample = [masks for pairs in found.pairs.values() for masks in pairs.values()]
        full_size_masks = FullSizeMasks.read(masks_by_sample, survey.encoding)
        erased_objects = find_erased_objects(survey.masks_with_objects, size, margin, survey.encoding)

    inputs = {split: dataset.images for split, dataset in datasets.items()}
    root = None if data is None else locate(data, {})
    splits = Splitter(val_fraction, seed, fold, group, table).split(datasets, inputs, root)
    num_raters = len(datasets["train"].masks)
    name = "demo set of generated chest phantoms" if data is None else data
    description = f"{name}: {survey.channels}x{size[0]}x{size[1]} images, {survey.encoding}"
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
        remarks=[*survey.remarks, *splits.remarks] + ([str(erased_objects)] if erased_objects else []),
        corrections=[*survey.corrections, *_corrections(survey, size, margin), *splits.corrections],
    )


def _parse_ignored(ignore_index: int | str | Sequence[int | str]) -> frozenset[int] | None:
    """Return the values to ignore, or None if they are to be found out."""
    words = [ignore_index] if isinstance(ignore_index, int | str) else ignore_index
    if "auto" in words:
        return None
    return frozenset(parse_value(str(word)) for word in words if word != "none")


@dataclass(frozen=True)
class _Survey:
    """What was found out by reading every file once."""

    channels: int
    encoding: MaskEncoding
    masks_with_objects: Mapping[MaskSource, Size] = field(default_factory=dict)  # Each with its own size.
    has_empty_masks: bool = False
    has_channel_files: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    remarks: Sequence[str] = ()
    corrections: Sequence[str] = ()


def _survey(
    found: SegmentationFiles,
    channels: int | None,
    classes: int | MaskEncoding | None,
    ignored: frozenset[int] | None,
    bad_files: BadFiles,
) -> _Survey:
    """Read every file once, and remove the pairs that cannot be used from `found`."""
    all_pairs = _join_splits(found)
    measures = bad_files.survey(list(all_pairs), measure_image)
    all_masks = [mask for masks in all_pairs.values() for mask in masks]
    numbers = bad_files.survey(all_masks, summarize_mask)
    summaries = {mask: MaskSummary.from_numbers(row) for mask, row in numbers.items()}
    channels = channels or most_channels(measures.values())

    most_files = max(map(_count_files, all_pairs), default=1)
    for image, masks in all_pairs.items():
        if _count_files(image) < most_files:
            bad_files.add(image, f"it has {_count_files(image)} of the {most_files} files for its channels")
        if image in measures and all(mask in summaries for mask in masks):
            problem = _pair_problem(measures[image], {mask: summaries[mask] for mask in masks}, channels)
            if problem:
                bad_files.add(image, problem)
    _drop_bad_pairs(found, bad_files)

    summaries = {mask: summaries[mask] for masks in _join_splits(found).values() for mask in masks}
    if isinstance(classes, MaskEncoding) and classes.values:
        encoding = _adapt_encoding(classes, found.table, summaries, ignored)
    else:
        num_classes = 2 if isinstance(classes, MaskEncoding) else classes
        encoding = choose_mask_encoding(summaries, found.table, num_classes, ignored)
    if encoding.values:
        for image, masks in _join_splits(found).items():
            problem = encoding.misfit({value for mask in masks for value in summaries[mask].pixels})
            if problem:
                bad_files.add(image, problem)
        _drop_bad_pairs(found, bad_files)
    absent = (ignored or frozenset()) - encoding.ignored
    if absent:
        found.remarks.append(f"--ignore-index {format_value(min(absent))} has no effect, since no mask has that value.")
    _drop_ignored_pairs(found, {mask for mask in summaries if summaries[mask].pixels.keys() <= encoding.ignored})

    images = _join_splits(found)
    used_masks = [mask for masks in images.values() for mask in masks]
    with_objects = {mask: summaries[mask].size for mask in used_masks if encoding.has_objects(summaries[mask].pixels)}
    return _Survey(
        channels,
        encoding,
        masks_with_objects=with_objects,
        has_empty_masks=any(mask not in with_objects for mask in used_masks),
        has_channel_files=most_files > 1,
        notes={"files": f"the masks are {found.source}", **describe_images([measures[image] for image in images])},
        remarks=found.remarks,
        corrections=found.corrections,
    )


def _corrections(survey: _Survey, size: Size, margin: int | None) -> list[str]:
    are_resized = bool(margin) or any(own_size != size for own_size in survey.masks_with_objects.values())
    has_one_object_class = len(survey.encoding.classes) == 2 and survey.encoding.has_background
    return [NEW_DICE] if are_resized or survey.has_empty_masks or not has_one_object_class else []


def _join_splits(found: SegmentationFiles) -> Pairs:
    return {image: masks for pairs in found.pairs.values() for image, masks in pairs.items()}


def _drop_bad_pairs(found: SegmentationFiles, bad_files: BadFiles) -> None:
    """Raise an error that names all bad files, unless they may be skipped."""
    for split, pairs in found.pairs.items():
        found.pairs[split] = {
            image: masks
            for image, masks in pairs.items()
            if not any(str(source) in bad_files.causes for source in (image, *masks))
        }
    bad_files.settle(*(len(pairs) for pairs in found.pairs.values()))


def _drop_ignored_pairs(found: SegmentationFiles, ignored_masks: set[MaskSource]) -> None:
    """Cityscapes's test masks are all void. Such an image would get a perfect score, whatever is predicted."""
    for split, pairs in list(found.pairs.items()):
        kept = {image: masks for image, masks in pairs.items() if not ignored_masks.issuperset(masks)}
        if len(kept) < len(pairs):
            found.remarks.append(f"Left out {len(pairs) - len(kept)} {split} image(s) whose every pixel is ignored.")
        found.pairs[split] = kept
        if not kept:
            del found.pairs[split]
    if "train" not in found.pairs:
        raise DataError("Every pixel of the training masks is ignored. Check --ignore-index.")


def _count_files(image: ImageSource) -> int:
    return len(image.files) if isinstance(image, ChannelFiles) else 1


def _pair_problem(image_measure: list[float], masks: Mapping[MaskSource, MaskSummary], channels: int) -> str | None:
    """Return why an image cannot be used with its masks, or None if it can."""
    image_channels, height, width, *_ = image_measure
    for mask, summary in masks.items():
        if summary.size != (height, width):
            return f"it is {height:.0f}x{width:.0f}, but {mask} is {summary.size[0]}x{summary.size[1]}"
    return misfit(int(image_channels), channels)


def _adapt_encoding(
    trained: MaskEncoding,
    table: ClassTable,
    summaries: Mapping[MaskSource, MaskSummary],
    ignored: frozenset[int] | None,
) -> MaskEncoding:
    """Return the encoding that gives other data the class indices of a `trained` model."""
    present = {value for summary in summaries.values() for value in summary.pixels}
    has_same_names = set(table.names.values()) == set(trained.names) and present & table.names.keys()
    if trained.names and (table.numbers_are_arbitrary or has_same_names):
        value_of = {name: value for value, name in table.names.items()}
        unknown = [name for name, value in value_of.items() if name not in trained.names and value in present]
        if unknown:
            raise DataError(f"The polygons have the label {unknown[0]!r}, but the model knows {trained}.")
        # A class that this data lacks gets a negative value, which no pixel has.
        values = [value_of.get(name, -index) for index, name in enumerate(trained.names)]
        trained = replace(trained, values=tuple(values))
    if ignored is None:
        ignored = (trained.ignored | table.ignored) - set(trained.values)
    return replace(trained, ignored=ignored & present)
