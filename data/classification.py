"""Labelled images, from arrays or a folder for each class."""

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
from .files.folders import class_folders, number_classes
from .files.sources import IMAGE_SETS, locate
from .formats.arrays import Stored, decode_labels, decode_stack, find_labelled
from .formats.images import (
    SUFFIXES,
    Size,
    commonest_size,
    decode_image,
    describe_images,
    fit,
    is_image,
    measure_image,
    misfit,
)
from .parts import Parts, Samples, digest, split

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
        self.images, self.labels, self.transform = images, labels, transform

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        image = torch.tensor(self.images[row]) / 255
        return self.transform(image) if self.transform else image, int(self.labels[row])


class PlainImages(LabelledImages):
    """With no transform to seed sample by sample, a whole batch is one lookup."""

    def unseeded_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[list(indices)]
        images = self.images.stacked().take(rows, axis=0).astype(np.float32)
        images /= 255
        return torch.from_numpy(images), torch.from_numpy(self.labels[rows])


@dataclass(frozen=True)
class _Source:
    """One part, still to be brought to a size and a number of channels."""

    pixels: Callable[[Size, int], Arrays]
    classes: Sequence[str]  # of each sample
    names: Sequence[str]
    measures: Sequence[list[float]]


def load_images(
    data: str | Path | None,
    *,
    size: Size | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    transforms: Sequence[str] = (),
    val_fraction: float = 0.1,
    seed: int = 0,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder, a .npz or a named set, or without `data` the demo set. `transforms` apply to training alone."""
    bad_files = BadFiles(skip_bad)
    if data is None:
        drawn = demo.digits().items()
        sources = {part: _from_stack(Arrays.of([x[:, None]]), y.astype(str), f"demo {part}") for part, (x, y) in drawn}
    else:
        root = locate(data, IMAGE_SETS, lone={".npz"})
        sources = (
            _from_arrays(stored)
            if (stored := find_labelled(root))
            else _from_folders(root, channels, classes, bad_files)
        )
    labels, classes = number_classes({part: source.classes for part, source in sources.items()}, classes, data)

    measures = [row for source in sources.values() for row in source.measures]
    native, channels = commonest_size(sources["train"].measures), channels or int(max(row[0] for row in measures))
    size = size or _scaled(native, min(1, LARGEST_DEFAULT_SIDE / max(native)))
    found = {part: PlainImages(each.pixels(size, channels), labels[part], each.names) for part, each in sources.items()}
    augmented = None
    if transforms:
        source = sources["train"]
        # Crops are cut from a copy with up to twice the detail, so that they are not blown up from `size`.
        kept = _scaled(native, min(1, 2 * max(size) / max(native))) if CROP in transforms else size
        pixels = found["train"].images if kept == size else source.pixels(kept, channels)
        augmented = LabelledImages(pixels, labels["train"], source.names, _compose(transforms, size))

    name = "demo set of generated digits" if data is None else data
    description = f"{name}: {channels}x{size[0]}x{size[1]} images, {len(classes)} classes"
    chosen = split(found, val_fraction, seed, augmented=augmented)
    return Parts(*chosen, (channels, *size), classes, description, describe_images(measures), bad_files.causes)


def _from_folders(
    root: Path, channels: int | None, known: Sequence[str] | None, bad_files: BadFiles
) -> dict[str, _Source]:
    def source(labelled: dict[Path, str]) -> _Source:
        files = [file for file in labelled if str(file) not in bad_files.causes]

        def pixels(size: Size, channels: int) -> Arrays:
            return decode_once(files, decode_image, size=size, channels=channels)

        return _Source(
            pixels, [labelled[file] for file in files], list(map(str, files)), [measures[file] for file in files]
        )

    found = class_folders(root, is_image, SUFFIXES, known)
    measures = bad_files.survey([file for labelled in found.values() for file in labelled], measure_image)
    channels = channels or int(max((row[0] for row in measures.values()), default=1))
    for file, row in measures.items():
        if fault := misfit(int(row[0]), channels):
            bad_files.add(file, fault)
    sources = {part: source(labelled) for part, labelled in found.items()}
    bad_files.settle(*(len(each.names) for each in sources.values()))
    return sources


def _from_arrays(found: dict[str, tuple[Stored, Stored]]) -> dict[str, _Source]:
    bad_files = BadFiles(skip=False)
    read = {
        part: (bad_files.decode([images], decode_stack)[0], bad_files.decode([labels], decode_labels)[0].values)
        for part, (images, labels) in found.items()
    }
    bad_files.settle()
    for (images, labels), names in zip(read.values(), found.values(), strict=True):
        if len(images.values) != len(labels):
            raise DataError(
                f"Expected one label for each image, but {names[0]} has {len(images.values)}, "
                f"and {names[1]} has {len(labels)}."
            )
    return {part: _from_stack(*both, str(found[part][0])) for part, both in read.items()}


def _from_stack(stack: Arrays, classes: np.ndarray, name: str) -> _Source:
    planes = stack.values

    def pixels(size: Size, channels: int) -> Arrays:
        if planes.shape[1:] == (channels, *size):  # then it is used where it lies
            return Arrays(planes.reshape(-1, *size), channels * np.arange(1, len(planes) + 1), stack.contents)
        try:
            return Arrays.of([fit(image, size, channels) for image in planes])
        except ValueError as error:
            raise DataError(f"Cannot read {name}: {error}.") from error

    names, measure = [f"{name}[{row}]" for row in range(len(planes))], [*planes.shape[1:], planes.min(), planes.max()]
    return _Source(pixels, classes.tolist(), names, [measure] * len(planes))


def _scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def _compose(names: Sequence[str], size: Size) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms import v2  # takes seconds to import, so only on request

    known = {
        CROP: v2.RandomResizedCrop(size, scale=(0.6, 1.0)),
        "flip": v2.RandomHorizontalFlip(),
        "rotate": v2.RandomRotation(15, v2.InterpolationMode.BILINEAR),
        "jitter": v2.ColorJitter(brightness=0.3, contrast=0.3),
    }
    if unknown := set(names) - set(known):
        raise DataError(f"Unknown transforms {sorted(unknown)}. Choose from {', '.join(known)}.")
    return v2.Compose([known[name] for name in names])
