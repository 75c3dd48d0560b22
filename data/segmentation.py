"""Images and their masks, from `[PART/]images/NAME.png` and `[PART/]masks/NAME[_mask].png`."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import demo
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.pairing import find_pairs
from .files.sources import locate
from .formats.images import Size, decode_image, describe_images, fit, measure_image, misfit
from .formats.masks import Convention, Mask, decode_mask, fit_mask, infer_convention, measure_mask
from .parts import Parts, Samples, digest, split


class MaskedImages(Samples):
    """Pairs of an image in [0, 1] and the class index of each of its pixels."""

    def __init__(self, images: Arrays, masks: Arrays, names: Sequence[str]) -> None:
        super().__init__(names, digest(images.contents, masks.contents))
        self.images, self.masks = images, masks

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
    seed: int = 0,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder, or without `data` the demo set. `channels` and `classes` default to what it holds.

    `classes` is a number, or the `classes` of parts that were read before. With a `margin`, images keep their
    proportions and are padded.
    """
    found, bad_files, notes = {}, BadFiles(skip_bad), dict[str, str]()
    if data is None:
        count = classes if isinstance(classes, int) else len(classes or "ab")
        channels, convention = channels or 1, Convention(tuple(range(count)) if count > 2 else ())
        for part, (images, masks) in demo.chests(size, count).items():
            found[part] = MaskedImages(
                Arrays.of([fit(image[None], size, channels, equalize, margin) for image in images]),
                Arrays.of([fit_mask(mask, size, margin, convention) for mask in masks]),
                [f"demo {part}[{row}]" for row in range(len(images))],
            )
    else:
        pairs = find_pairs(locate(data, {}), bad_files)
        channels, convention, notes = _survey(pairs, channels, classes, bad_files)
        for part, paired in pairs.items():
            found[part] = MaskedImages(
                decode_once(list(paired), decode_image, size=size, channels=channels, equalize=equalize, margin=margin),
                decode_once(list(paired.values()), decode_mask, size=size, margin=margin, convention=convention),
                [str(image) for image in paired],
            )

    name = "demo set of generated chest phantoms" if data is None else data
    description = f"{name}: {channels}x{size[0]}x{size[1]} images, {convention}"
    chosen, shape = split(found, val_fraction, seed), (channels, *size)
    return Parts(*chosen, shape, convention.classes, description, notes | {"masks": str(convention)}, bad_files.causes)


def _survey(
    pairs: dict[str, dict[Path, Mask]], channels: int | None, classes: int | Sequence[str] | None, bad_files: BadFiles
) -> tuple[int, Convention, dict[str, str]]:
    """The channels, what the masks' values mean, and notes. Takes the pairs that cannot be used out of `pairs`."""
    images = bad_files.survey([image for paired in pairs.values() for image in paired], measure_image)
    masks = bad_files.survey([mask for paired in pairs.values() for mask in paired.values()], measure_mask)
    channels = channels or int(max((row[0] for row in images.values()), default=1))
    known = Convention.of(classes) if isinstance(classes, Sequence) and len(classes) > 2 else None

    def is_usable(image: Path, mask: Mask) -> bool:
        if image not in images or mask not in masks:
            return False
        (own, height, width, *_), (rows, columns, *values) = images[image], masks[mask]
        if (height, width) != (rows, columns):
            bad_files.add(image, f"it is {height:.0f}x{width:.0f}, but {mask} is {rows}x{columns}")
        elif fault := misfit(int(own), channels) or (known and known.misfit(values)):
            bad_files.add(image, fault)
        return str(image) not in bad_files.causes

    for part, paired in pairs.items():
        pairs[part] = {image: mask for image, mask in paired.items() if is_usable(image, mask)}
    bad_files.settle(*map(len, pairs.values()))
    values = {mask: set(masks[mask][2:]) for paired in pairs.values() for mask in paired.values()}
    convention = known or infer_convention(values, len(classes) if isinstance(classes, Sequence) else classes)
    return channels, convention, describe_images([images[image] for paired in pairs.values() for image in paired])
