"""Masks that are stored as outlines: the shapes of one image, and how they are checked and drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..errors import DataError
from .images import Size, open_image
from .limits import require_within

IGNORED_LABEL = "__ignore__"  # This is LabelMe's label for pixels that do not count.
IGNORED_VALUE = 255
PHOTO_SUFFIXES = (".jpeg", ".jpg", ".png", ".webp")
FARTHEST_POINT = 16  # In lengths of the image. A tile may keep outlines that reach into the tiles around it.

Shape = tuple[str, Any]  # A label, and an outline in its file's own form.


@dataclass(frozen=True)
class Outlines:
    """The labelled shapes of one image.

    `image` is the file that was found for `image_path`. `value_of` maps each label to the value that it is drawn with.
    """

    file: Path
    image_path: str
    shapes: Sequence[Shape] = field(compare=False)
    size: Size = (0, 0)
    image: Path = Path()
    value_of: Mapping[str, int] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return f"{self.file}[{self.image_path}]"

    @property
    def files(self) -> tuple[Path, ...]:
        """The cache draws the mask again if one of these changes."""
        return self.file, self.image

    def read(self) -> np.ndarray:
        return self._draw_all(self.shapes, self.size)

    def _draw_all(self, shapes: Sequence[Shape], size: Size) -> np.ndarray:
        """Draw the shapes in their order, so that a later one covers an earlier one."""
        require_within(math.prod(size), "pixels")
        values = np.zeros(size, np.uint8, order="F")  # pycocotools has its masks in this order too.
        covers_pixels = False
        for label, shape in shapes:
            is_inside = self._draw(shape, size)
            columns = np.flatnonzero(is_inside.any(0))
            if len(columns):
                span = slice(columns[0], columns[-1] + 1)
                np.copyto(values[:, span], self.value_of[label], where=is_inside[:, span])
                covers_pixels = True
        if shapes and not covers_pixels:
            raise ValueError("its outlines cover no pixel of the image")
        return np.ascontiguousarray(values)

    def _draw(self, shape: Any, size: Size) -> np.ndarray:
        """Return which pixels are inside a shape."""
        raise NotImplementedError


def as_points(coordinates: Any, size: Size) -> np.ndarray:
    """Return [x, y, x, y, ...] or [[x, y], ...] as (points, 2). The drawing libraries crash on what this refuses."""
    numbers = np.array(coordinates, float)
    if numbers.size % 2 or numbers.shape[1:] not in ((), (2,), (1, 2)):
        raise ValueError("one of its outlines is not a list of x and y")
    is_far = ~(np.abs(numbers) <= FARTHEST_POINT * max(size))  # This is also true of NaN.
    if is_far.any():
        raise ValueError(f"one of its outlines has the coordinate {numbers[is_far][0]:g}, which is not in the image")
    return numbers.reshape(-1, 2)


def require_pixels(outlines: Sequence[np.ndarray]) -> None:
    """Refuse the points of an image's `outlines` if they are fractions of its sides, as YOLO has them."""
    outlines = [points for points in outlines if len(points)]
    if outlines and all(np.abs(points).max() <= 1 for points in outlines):
        raise ValueError(
            "its coordinates all lie between 0 and 1. Every mask is empty unless they count pixels, so multiply them "
            "by the image's width and height"
        )


def require_pycocotools() -> None:
    if not find_spec("pycocotools"):
        raise DataError(
            "The polygons of COCO and YOLO need pycocotools. Install anyrank's `coco` extra: pip install '.[coco]'"
        )


def fill_polygons(polygons: Sequence[np.ndarray], size: Size) -> np.ndarray:
    """Return which pixels have their centers inside any of the `polygons`."""
    from pycocotools import mask as coco

    coordinates = [points.ravel().tolist() for points in polygons if len(points) >= 3]
    if not coordinates:
        return np.zeros(size, bool)
    return coco.decode(coco.merge(coco.frPyObjects(coordinates, *size))).view(bool)


class Header(NamedTuple):
    stored_size: Size
    orientation: int = 1  # This is EXIF's code for how viewers turn or mirror the image.

    @property
    def is_turned(self) -> bool:
        return self.orientation in range(2, 9)

    @property
    def upright_size(self) -> Size:
        height, width = self.stored_size
        return (width, height) if self.orientation in range(5, 9) else (height, width)


def read_header(image: Path) -> Header:
    """Return an image's size and orientation. A photo is not decoded for that."""
    if image.suffix.lower() not in PHOTO_SUFFIXES:
        height, width, *_ = np.asarray(open_image(image)).shape
        return Header((height, width))
    with Image.open(image) as photo:
        exif = Image.Image.getexif(photo)  # A PNG's own method would decode it.
        return Header((photo.height, photo.width), exif.get(ExifTags.Base.Orientation, 1))
