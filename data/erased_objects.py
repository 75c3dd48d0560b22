"""Whether shrinking the masks to the network's size erases their objects.

An object is all that one mask has of one class. A size erases it if it leaves less than half of its pixels.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from .files.cache import decode_once
from .formats.images import Size, place
from .formats.mask_encoding import IGNORE_INDEX, MaskEncoding, class_indices, fit_mask
from .formats.masks import MaskSource, count_values

MOST_MEASURED_MASKS = 100
TOLERATED_SHARE = 0.1  # Nearly every dataset has a few objects that are too small for any size.
FEWEST_OBJECTS_OF_A_CLASS = 5  # Fewer say little about their class.


class ErasedObjects(NamedTuple):
    size: Size
    loss: str  # What `size` erases, such as "12 of 60 objects".
    better_size: Size  # This one keeps the objects.

    def __str__(self) -> str:
        return (
            f"Shrinking the masks to {_as_option(self.size)} erases {self.loss} that were measured, so the network "
            f"cannot learn them. --size {_as_option(self.better_size)} keeps them."
        )


def find_erased_objects(
    masks: Mapping[MaskSource, Size], size: Size, margin: int | None, encoding: MaskEncoding
) -> ErasedObjects | None:
    """Return None if `size` keeps nearly all objects. `masks` maps those that are not empty to their own sizes."""
    if not masks:
        return None
    sources = list(masks)
    sample = [sources[index] for index in np.unique(np.linspace(0, len(sources) - 1, MOST_MEASURED_MASKS).astype(int))]
    largest = max(height for height, _ in masks.values()), max(width for _, width in masks.values())

    def loss_at(size: Size) -> str | None:
        rows, columns = place(largest, size, margin)
        if rows.stop - rows.start >= largest[0] and columns.stop - columns.start >= largest[1]:
            return None  # No mask is shrunk.
        counts = decode_once(sample, _count_erased, size=size, margin=margin, encoding=encoding)
        erased, objects = counts.stacked().sum(0)
        return _describe_loss(erased, objects, encoding)

    loss = loss_at(size)
    if not loss:
        return None
    better_size = (2 * size[0], 2 * size[1])
    while loss_at(better_size):
        better_size = (2 * better_size[0], 2 * better_size[1])
    return ErasedObjects(size, loss, better_size)


def _count_erased(mask: MaskSource, size: Size, margin: int | None, encoding: MaskEncoding) -> np.ndarray:
    """Shrink a mask and enlarge it again. Return (2, classes): which classes that erases, and which the mask has."""
    values = mask.read()
    labels = class_indices(values, encoding)
    height, width = labels.shape
    shrunk = fit_mask(values, size, margin, encoding)[place((height, width), size, margin)]
    restored = np.asarray(Image.fromarray(shrunk).resize((width, height), Image.Resampling.NEAREST))

    areas = count_values(labels)
    kept_areas = count_values(labels[restored == labels])
    if encoding.has_background:
        del areas[0]
    if encoding.ignored:
        del areas[IGNORE_INDEX]
    classes = range(len(encoding.classes))
    is_erased = [2 * kept_areas[label] < areas[label] for label in classes]
    is_present = [label in areas for label in classes]
    return np.array([is_erased, is_present], np.int64)


def _describe_loss(erased: np.ndarray, objects: np.ndarray, encoding: MaskEncoding) -> str | None:
    """Given each class's counts, return what is lost, or None if that is little."""
    if erased.sum() > TOLERATED_SHARE * objects.sum():
        return f"{erased.sum()} of the {objects.sum()} objects"
    for name, its_erased, its_objects in zip(encoding.classes, erased, objects, strict=True):
        if its_objects >= FEWEST_OBJECTS_OF_A_CLASS and 2 * its_erased > its_objects:
            return f"{its_erased} of the {its_objects} objects of the class {name!r}"
    return None


def _as_option(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
