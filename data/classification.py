"""Labelled images, from arrays, from one folder per class, or from files that a table lists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from . import demo
from .errors import DataError
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.class_files import ClassFiles, find_class_files
from .files.sources import IMAGE_SETS, locate
from .folders import number_classes
from .formats.arrays import Stored, decode_labels, decode_stack, find_labelled, measure_stack
from .formats.images import (
    SUFFIXES,
    Size,
    ValueRanges,
    decode_image,
    describe_images,
    fit,
    is_image,
    measure_image,
    misfit,
    most_channels,
    most_common_size,
)
from .parts import Parts, Samples, digest
from .scaling import SET_RANGE_CORRECTION, RangeChoice, Scaling, choose_scaling
from .splitter import Splitter
from .splitting import Fold

CROP = "random-resized-crop"
LARGEST_DEFAULT_SIDE = 64


class LabelledImages(Samples):
    """Pairs of an image in [0, 1] and its label."""

    def __init__(
        self,
        images: Arrays,
        labels: np.ndarray,
        names: Sequence[str],
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(names, digest(images.contents, labels))
        self.images = images
        self.labels = labels
        self.transform = transform

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        image = torch.tensor(self.images[row]) / 255
        if self.transform:
            image = self.transform(image)
        return image, int(self.labels[row])


class PlainImages(LabelledImages):
    """Images without a transform. No sample needs its own seed, so a whole batch can be fetched in one lookup."""

    def unseeded_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[list(indices)]
        images = self.images.stacked().take(rows, axis=0).astype(np.float32)
        images /= 255
        return torch.from_numpy(images), torch.from_numpy(self.labels[rows])


@dataclass(frozen=True)
class _Source:
    """One split, before its images are brought to a common size and number of channels."""

    decode: Callable[[Size, int], Arrays]  # decode(size, channels) returns the images.
    # The other fields have one entry per sample.
    class_names: Sequence[str]
    names: Sequence[str]
    measures: Sequence[list[float]]  # See `measure_image`.


def load_images(
    data: str | Path | None,
    *,
    size: Size | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    transforms: Sequence[str] = (),
    value_ranges: RangeChoice = "auto",
    val_fraction: float = 0.1,
    fold: Fold | None = None,
    seed: int = 0,
    group: str | None = None,
    table: str | Path | None = None,
    label: str | None = None,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder, a .npz or a named dataset, or without `data` the demo set. `transforms` apply only to training.

    `value_ranges`, such as [(0, 4095)], scale images that are deeper than 8 bits. `label` is the column of `table`
    that has the classes, where that is not plain. `Splitter` explains `group`.
    """
    bad_files = BadFiles(skip_bad)
    root = None if data is None else locate(data, IMAGE_SETS, lone={".npz"})
    found = ClassFiles()
    if root is None:
        sources, scaling = _from_demo(), Scaling()
    elif stored := find_labelled(root):
        sources, scaling = _from_arrays(stored, value_ranges)
    else:
        found = find_class_files(root, is_image, SUFFIXES, classes, bad_files, table=table, label=label)
        sources, scaling = _from_folders(found.by_split, channels, value_ranges, bad_files)
    if label and not found.by_split:
        raise DataError("--label is for image files that a table lists, and this data has labels of its own.")
    class_names = {split: source.class_names for split, source in sources.items()}
    labels, classes = number_classes(class_names, classes, data)

    measures = [measure for source in sources.values() for measure in source.measures]
    native_size = most_common_size(sources["train"].measures)
    channels = channels or most_channels(measures)
    size = size or _shrink_to(native_size, LARGEST_DEFAULT_SIDE)
    datasets = {}
    for split, source in sources.items():
        datasets[split] = PlainImages(source.decode(size, channels), labels[split], source.names)

    augmented = None
    if transforms:
        images = datasets["train"].images
        # Crops are cut from a copy with up to twice the detail, so that they need not be upsampled from `size`.
        detailed_size = _shrink_to(native_size, 2 * max(size))
        if CROP in transforms and detailed_size != size:
            images = sources["train"].decode(detailed_size, channels)
        augmented = LabelledImages(images, labels["train"], sources["train"].names, _compose(transforms, size))

    splitter = Splitter(val_fraction, seed, fold, group, table)
    inputs = {split: dataset.images for split, dataset in datasets.items()}
    splits = splitter.split(datasets, inputs, root, labels=labels["train"], classes=classes, augmented=augmented)
    name = "demo set of generated digits" if data is None else data
    description = f"{name}: {channels}x{size[0]}x{size[1]} images{scaling.description}, {len(classes)} classes"
    return Parts(
        splits.train,
        splits.val,
        splits.test,
        shape=(channels, *size),
        classes=classes,
        description=description + splits.description,
        notes=describe_images(measures),
        skipped=bad_files.causes,
        remarks=[*found.remarks, *scaling.remarks, *splits.remarks],
        corrections=[*found.corrections, *scaling.corrections, *splits.corrections],
        value_ranges=scaling.ranges,
    )


def _from_demo() -> dict[str, _Source]:
    sources = {}
    for split, (images, labels) in demo.digits().items():
        stack = Arrays.of([images[:, None]])
        sources[split] = _from_stack(stack, labels.astype(str), f"demo {split}")
    return sources


def _from_folders(
    files_by_split: dict[str, dict[Path, str]], channels: int | None, value_ranges: RangeChoice, bad_files: BadFiles
) -> tuple[dict[str, _Source], Scaling]:
    all_files = [file for files in files_by_split.values() for file in files]
    measures = bad_files.survey(all_files, measure_image)
    channels = channels or most_channels(measures.values())
    for file, measure in measures.items():
        problem = misfit(int(measure[0]), channels)
        if problem:
            bad_files.add(file, problem)

    usable = {}
    for split, files in files_by_split.items():
        usable[split] = [file for file in files if str(file) not in bad_files.causes]
    bad_files.settle(*map(len, usable.values()))

    scaling = choose_scaling(value_ranges, usable["train"], measures)
    sources = {}
    for split, class_of_file in files_by_split.items():
        sources[split] = _from_files(usable[split], class_of_file, measures, scaling.ranges)
    return sources, scaling


def _from_files(
    files: list[Path], class_of_file: dict[Path, str], measures: dict[Path, list[float]], value_ranges: ValueRanges
) -> _Source:
    def decode(size: Size, channels: int) -> Arrays:
        return decode_once(files, decode_image, size=size, channels=channels, value_ranges=value_ranges)

    return _Source(
        decode,
        class_names=[class_of_file[file] for file in files],
        names=[str(file) for file in files],
        measures=[measures[file] for file in files],
    )


def _from_arrays(
    stored: dict[str, tuple[Stored, Stored]], value_ranges: RangeChoice
) -> tuple[dict[str, _Source], Scaling]:
    bad_files = BadFiles(skip=False)  # An array is a whole split, so it cannot be skipped.
    if value_ranges == "auto":
        train_images, _ = stored["train"]
        found = bad_files.survey([train_images], measure_stack).values()
        value_ranges = [(low, high) for low, high in found if low or high]
    value_range = value_ranges[0] if value_ranges else None
    decoded = {}
    for split, (stored_images, stored_labels) in stored.items():
        images, _ = bad_files.decode([stored_images], decode_stack, value_range=value_range)
        labels, _ = bad_files.decode([stored_labels], decode_labels)
        decoded[split] = (images, labels)
    bad_files.settle()

    sources = {}
    for split, (images, labels) in decoded.items():
        stored_images, stored_labels = stored[split]
        if len(images.values) != len(labels.values):
            raise DataError(
                f"Expected one label for each image, but {stored_images} has {len(images.values)}, "
                f"and {stored_labels} has {len(labels.values)}."
            )
        sources[split] = _from_stack(images, labels.values, str(stored_images))
    return sources, Scaling(value_ranges, corrections=[SET_RANGE_CORRECTION] if value_ranges else [])


def _from_stack(stack: Arrays, class_names: np.ndarray, name: str) -> _Source:
    """Return the source for one array of images (count, channels, height, width)."""
    images = stack.values

    def decode(size: Size, channels: int) -> Arrays:
        if images.shape[1:] == (channels, *size):  # Nothing has to be converted, so the array is not copied.
            ends = channels * np.arange(1, len(images) + 1)
            return Arrays(images.reshape(-1, *size), ends, stack.contents)
        try:
            return Arrays.of([fit(image, size, channels) for image in images])
        except ValueError as error:
            raise DataError(f"Cannot read {name}: {error}.") from error

    names = [f"{name}[{row}]" for row in range(len(images))]
    measure = [*images.shape[1:], images.min(), images.max()]
    return _Source(decode, class_names.tolist(), names, [measure] * len(images))


def _shrink_to(size: Size, longest_side: int) -> Size:
    """Return `size`, scaled down if necessary so that no side exceeds `longest_side`."""
    factor = min(1, longest_side / max(size))
    height = max(1, round(size[0] * factor))
    width = max(1, round(size[1] * factor))
    return height, width


def _compose(names: Sequence[str], size: Size) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms import v2  # This import takes seconds, so it waits until it is needed.

    known = {
        CROP: v2.RandomResizedCrop(size, scale=(0.6, 1.0)),
        "flip": v2.RandomHorizontalFlip(),
        "rotate": v2.RandomRotation(15, v2.InterpolationMode.BILINEAR),
        "jitter": v2.ColorJitter(brightness=0.3, contrast=0.3),
    }
    unknown = set(names) - set(known)
    if unknown:
        raise DataError(f"Unknown transforms {sorted(unknown)}. Choose from {', '.join(known)}.")
    return v2.Compose([known[name] for name in names])
