"""Images and their masks, from `[SPLIT/]images/NAME.png` and `[SPLIT/]masks/NAME[_mask].png`."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import demo
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.pairing import find_pairs
from .files.sources import locate
from .formats.images import Size, decode_image, describe_images, fit, measure_image, misfit, most_channels
from .formats.masks import Mask, MaskEncoding, decode_masks_once, fit_mask, infer_mask_encoding, measure_mask
from .parts import Parts, Samples, describe_fold, digest, train_val_test_split
from .splitting import Fold


class MaskedImages(Samples):
    """Pairs of an image in [0, 1] and the class index of each of its pixels."""

    def __init__(self, images: Arrays, masks: Arrays, names: Sequence[str]) -> None:
        super().__init__(names, digest(images.contents, masks.contents))
        self.images = images
        self.masks = masks

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self.rows[index]
        return torch.tensor(self.images[row]) / 255, torch.tensor(self.masks[row])


def load_segmentation(
    data: str | Path | None,
    *,
    size: Size = (128, 128),
    margin: int | None = None,
    channels: int | None = None,
    classes: int | Sequence[str] | None = None,
    equalize: bool = True,
    val_fraction: float = 0.2,
    fold: Fold | None = None,
    seed: int = 0,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder, or without `data` the demo set. `channels` and `classes` default to what the data has.

    `classes` is a number, or the `classes` of data that was read before. With a `margin`, images keep their
    aspect ratio and are padded.
    """
    bad_files = BadFiles(skip_bad)
    datasets = {}
    notes: dict[str, str] = {}
    if data is None:
        channels = channels or 1
        num_classes = _count_demo_classes(classes)
        encoding = MaskEncoding(tuple(range(num_classes))) if num_classes > 2 else MaskEncoding()
        for split, (demo_images, demo_masks) in demo.chests(size, num_classes).items():
            images = Arrays.of([fit(image[None], size, channels, equalize, margin) for image in demo_images])
            masks = Arrays.of([fit_mask(mask, size, margin, encoding) for mask in demo_masks])
            names = [f"demo {split}[{row}]" for row in range(len(images))]
            datasets[split] = MaskedImages(images, masks, names)
    else:
        pairs = find_pairs(locate(data, {}), bad_files)
        channels, encoding, notes = _survey(pairs, channels, classes, bad_files)
        for split, mask_of_image in pairs.items():
            files = list(mask_of_image)
            images = decode_once(files, decode_image, size=size, channels=channels, equalize=equalize, margin=margin)
            masks = decode_masks_once(list(mask_of_image.values()), size, margin, encoding)
            datasets[split] = MaskedImages(images, masks, [str(file) for file in files])

    train, val, test = train_val_test_split(datasets, val_fraction, seed, fold=fold)
    name = "demo set of generated chest phantoms" if data is None else data
    return Parts(
        train,
        val,
        test,
        shape=(channels, *size),
        classes=encoding.classes,
        description=f"{name}: {channels}x{size[0]}x{size[1]} images, {encoding}{describe_fold(datasets, fold)}",
        notes=notes | {"masks": str(encoding)},
        skipped=bad_files.causes,
    )


def _count_demo_classes(classes: int | Sequence[str] | None) -> int:
    if isinstance(classes, int):
        return classes
    return len(classes) if classes else 2


def _survey(
    pairs: dict[str, dict[Path, Mask]], channels: int | None, classes: int | Sequence[str] | None, bad_files: BadFiles
) -> tuple[int, MaskEncoding, dict[str, str]]:
    """Return the number of channels, the masks' encoding, and notes. Removes unusable pairs from `pairs`."""
    images, masks = _images_and_masks(pairs)
    image_measures = bad_files.survey(images, measure_image)
    mask_measures = bad_files.survey(masks, measure_mask)
    channels = channels or most_channels(image_measures.values())
    known_encoding = None
    if isinstance(classes, Sequence) and len(classes) > 2:
        known_encoding = MaskEncoding.from_classes(classes)

    for split, mask_of_image in pairs.items():
        usable = {}
        for image, mask in mask_of_image.items():
            if image not in image_measures or mask not in mask_measures:
                continue  # One of the two is unreadable, which `bad_files` already knows.
            problem = _pair_problem(mask, image_measures[image], mask_measures[mask], channels, known_encoding)
            if problem:
                bad_files.add(image, problem)
            if str(image) not in bad_files.causes:
                usable[image] = mask
        pairs[split] = usable
    split_sizes = [len(usable) for usable in pairs.values()]
    bad_files.settle(*split_sizes)

    images, masks = _images_and_masks(pairs)
    values_of_mask = {mask: set(mask_measures[mask][2:]) for mask in masks}
    num_classes = len(classes) if isinstance(classes, Sequence) else classes
    encoding = known_encoding or infer_mask_encoding(values_of_mask, num_classes)
    notes = describe_images([image_measures[image] for image in images])
    return channels, encoding, notes


def _images_and_masks(pairs: dict[str, dict[Path, Mask]]) -> tuple[list[Path], list[Mask]]:
    """Return the images and the masks of all splits."""
    images: list[Path] = []
    masks: list[Mask] = []
    for mask_of_image in pairs.values():
        images.extend(mask_of_image.keys())
        masks.extend(mask_of_image.values())
    return images, masks


def _pair_problem(
    mask: Mask, image_measure: list[float], mask_measure: list[int], channels: int, encoding: MaskEncoding | None
) -> str | None:
    """Return why an image cannot be used with its mask, or None if it can."""
    image_channels, height, width, *_ = image_measure
    mask_height, mask_width, *mask_values = mask_measure
    if (height, width) != (mask_height, mask_width):
        return f"it is {height:.0f}x{width:.0f}, but {mask} is {mask_height}x{mask_width}"
    problem = misfit(int(image_channels), channels)
    if problem is None and encoding is not None:
        return encoding.misfit(mask_values)
    return problem
