"""Mask files as class indices. What a pixel's value means is decided once, over the whole set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..errors import DataError
from .images import Size, open_image, resized

COLOUR = 1 << 24  # marks a value as packed red, green and blue
MOST_CLASSES, MOST_GREYS = 100, 16  # more distinct values than this are the soft edges of a two-class mask


@dataclass(frozen=True)
class Convention:
    """Either `values` lists each class's pixel value, or all above `threshold` is foreground."""

    values: tuple[int, ...] = ()
    threshold: float = 0

    @property
    def classes(self) -> list[str]:
        return [_spell(value) for value in self.values] or ["background", "foreground"]

    @classmethod
    def of(cls, classes: Sequence[str]) -> "Convention":
        """The one that has these `classes`."""
        return cls(tuple(COLOUR | int(name[1:], 16) if name[0] == "#" else int(name) for name in classes))

    def misfit(self, values: Sequence[int]) -> str | None:
        strangers = set(values) - set(self.values)
        return f"its mask has the value {_spell(min(strangers))}, but the model knows {self}" if strangers else None

    def __str__(self) -> str:
        if self.values:
            return f"{len(self.values)} classes with mask values {', '.join(self.classes)}"
        return f"foreground where the mask is above {self.threshold:g}"


class Mask(NamedTuple):
    """One file, or a left and a right half."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return " with ".join(map(str, self.files))


def measure_mask(mask: Mask) -> np.ndarray:
    """Height, width, and the values that it holds."""
    values = _joined(mask)
    return np.concatenate([values.shape, np.unique(values)])


def decode_mask(mask: Mask, size: Size, margin: int | None, convention: Convention) -> np.ndarray:
    return fit_mask(_joined(mask), size, margin, convention)


def fit_mask(values: np.ndarray, size: Size, margin: int | None, convention: Convention) -> np.ndarray:
    if convention.values:
        labels = np.searchsorted(convention.values, values).astype(np.uint8)
        return resized(labels, size, margin, Image.Resampling.NEAREST)
    foreground = (_brightness(values.astype(np.int64)) > convention.threshold).astype(np.float32)
    return (resized(foreground, size, margin, Image.Resampling.BILINEAR) >= 0.5).astype(np.uint8)


def paint_mask(labels: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Class indices with the values that the training masks had. Two classes become 0 and 255."""
    values = np.array(Convention.of(classes).values if len(classes) > 2 else (0, 255))
    if values.max() < COLOUR:
        return Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[labels])
    colours = np.where(values[:, None] < COLOUR, values[:, None], values[:, None] >> np.array([16, 8, 0]) & 255)
    return Image.fromarray(colours.astype(np.uint8)[labels])


def infer_convention(held: Mapping[Mask, set[int]], classes: int | None) -> Convention:
    """From the values that each mask holds, and the number of `classes` if it is known."""
    per_file = held.values()
    lossy = any(file.suffix.lower() in (".jpg", ".jpeg") for mask in held for file in mask.files)
    values = sorted(set().union(*per_file))
    if values == [0] and classes is None:
        raise DataError("Every mask is empty. Check that the masks' folder holds the right files.")
    zero_one_or_255 = all(found <= {0, 1} or found <= {0, 255} for found in per_file)
    indices = values[-1] < MOST_CLASSES and not lossy
    if classes in (None, 2) and (zero_one_or_255 or (classes == 2 and indices)):
        return Convention(threshold=0)
    soft = lossy or len(values) > (MOST_CLASSES if indices or values[-1] >= COLOUR else MOST_GREYS)
    if classes == 2 or (classes is None and (soft or len(values) == 2)):
        return _two_classes(held, values)
    if indices and values[-1] < (classes or MOST_CLASSES):
        return Convention(tuple(range(classes or values[-1] + 1)))
    if classes == len(values) or (classes is None and values[-1] >= COLOUR):
        return Convention(tuple(values))
    shown = ", ".join(map(_spell, values[:12])) + (", ..." if len(values) > 12 else "")
    raise DataError(
        f"The masks hold {len(values)} values ({shown}). Pass --classes {len(values)} if each is a class, "
        "or --classes 2 if they are the soft edges of one."
    )


def _two_classes(held: Mapping[Mask, set[int]], values: list[int]) -> Convention:
    """Cut halfway between the darkest and the brightest, unless that would turn masks round or wipe them out."""
    brightness = _brightness(np.array(values))
    if len(values) == 2 and brightness[0] >= brightness[1]:  # such as red on white
        return Convention(tuple(values))
    if len(values) > 1 and brightness.min() == brightness.max():
        raise DataError("The masks' colours are all equally bright, so none is the background. Draw them on black.")
    threshold = float(brightness.min() + brightness.max()) / 2
    if threshold > 1 and (dim := [mask for mask, found in held.items() if found - {255} == {0, 1}]):
        raise DataError(
            f"{dim[0]} has the value 1, but the masks' values reach {brightness.max()}, so it would count as "
            "background. Give the foreground one value in all masks. No value can mark pixels to ignore."
        )
    return Convention(threshold=threshold)


def _joined(mask: Mask) -> np.ndarray:
    halves = [_read_values(file) for file in mask.files]
    if len({half.shape for half in halves}) > 1:
        raise ValueError("the halves differ in size")
    return np.maximum.reduce(halves)


def _read_values(file: Path) -> np.ndarray:
    """A number for each pixel: its grey level, its palette index or its colour."""
    image = open_image(file)
    if isinstance(image, Image.Image) and (len(image.getbands()) > 1 or _has_arbitrary_indices(image)):
        colours, alpha = np.split(np.asarray(image.convert("RGBA")), [3], axis=2)
        # What is transparent is background. If all else is black, the shape was drawn in alpha alone.
        shown = colours * (alpha > 127)
        image = shown if shown.any() or alpha.all() else alpha
    pixels = np.asarray(image)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.ndim == 3 and pixels.shape[2] == 3:
        red, green, blue = pixels.astype(np.int64).transpose(2, 0, 1)
        return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)
    if pixels.ndim != 2 or (pixels < 0).any() or (pixels != np.round(pixels)).any():
        raise ValueError("a mask must be one plane of whole numbers, none negative")
    return pixels.astype(np.int64)


def _has_arbitrary_indices(image: Image.Image) -> bool:
    """Whether a palette was made to save space, not to number classes: then its background need not come first."""
    if image.mode != "P":
        return False
    (entries := image.copy()).apply_transparency()
    colours, alpha = np.split(np.reshape(entries.getpalette("RGBA") or [0] * 4, (-1, 4)), [3], axis=1)
    if not alpha.all():
        return bool(alpha[0])
    is_grey, is_one_on_black = (colours == colours[:, :1]).all(), not colours[1:].any()
    return bool(colours[0].any() and (is_grey or is_one_on_black))


def _brightness(values: np.ndarray) -> np.ndarray:
    brightest = np.maximum.reduce([values >> 16 & 255, values >> 8 & 255, values & 255])
    return np.where(values >= COLOUR, brightest, values)


def _spell(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)
