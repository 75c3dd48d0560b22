"""Mask files as class indices. What a pixel's value means is decided once, for the whole dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..errors import DataError
from ..files.cache import Arrays, decode_once
from .images import Size, open_image, resize_plane

COLOR_FLAG = 1 << 24  # This bit marks a value whose three lower bytes are red, green and blue.
# Masks with more distinct values than these limits are taken for two classes with soft edges.
MAX_CLASSES = 100
MAX_GRAY_LEVELS = 16


@dataclass(frozen=True)
class MaskEncoding:
    """How pixel values map to classes: `values` lists each class's value, or all above `threshold` is foreground."""

    values: tuple[int, ...] = ()
    threshold: float = 0

    @property
    def classes(self) -> list[str]:
        if not self.values:
            return ["background", "foreground"]
        return [_format_value(value) for value in self.values]

    @classmethod
    def from_classes(cls, classes: Sequence[str]) -> "MaskEncoding":
        """Return the encoding whose `classes` are these names, such as "128" or "#ff0000"."""
        return cls(tuple(_parse_value(name) for name in classes))

    def misfit(self, values: Sequence[int]) -> str | None:
        """Return why a mask with these `values` does not fit this encoding, or None if it does."""
        unknown = set(values) - set(self.values)
        if unknown:
            return f"its mask has the value {_format_value(min(unknown))}, but the model knows {self}"
        return None

    def __str__(self) -> str:
        if self.values:
            return f"{len(self.values)} classes with mask values {', '.join(self.classes)}"
        return f"foreground where the mask is above {self.threshold:g}"


class Mask(NamedTuple):
    """The files of one mask: a single file, or a left and a right half."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return " with ".join(str(file) for file in self.files)


def measure_mask(mask: Mask) -> np.ndarray:
    """Return a mask's height and width, followed by its distinct values."""
    values = _read_mask(mask)
    return np.concatenate([values.shape, np.unique(values)])


def decode_masks_once(masks: Sequence[Mask], size: Size, margin: int | None, encoding: MaskEncoding) -> Arrays:
    """Return the class indices of all `masks`, from the cache if possible."""
    return decode_once(masks, decode_mask, size=size, margin=margin, encoding=encoding)


def decode_mask(mask: Mask, size: Size, margin: int | None, encoding: MaskEncoding) -> np.ndarray:
    return fit_mask(_read_mask(mask), size, margin, encoding)


def fit_mask(values: np.ndarray, size: Size, margin: int | None, encoding: MaskEncoding) -> np.ndarray:
    """Return a mask's pixel `values` as class indices, resized to `size`."""
    if encoding.values:
        labels = np.searchsorted(encoding.values, values).astype(np.uint8)
        return resize_plane(labels, size, margin, Image.Resampling.NEAREST)
    is_foreground = _brightness(values.astype(np.int64)) > encoding.threshold
    coverage = resize_plane(is_foreground.astype(np.float32), size, margin, Image.Resampling.BILINEAR)
    return (coverage >= 0.5).astype(np.uint8)


def paint_mask(labels: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Return class indices as an image with the values that the training masks had. Two classes become 0 and 255."""
    values = np.array([0, 255])
    if len(classes) > 2:
        values = np.array(MaskEncoding.from_classes(classes).values)
    if values.max() < COLOR_FLAG:
        dtype = np.uint8 if values.max() < 256 else np.uint16
        return Image.fromarray(values.astype(dtype)[labels])
    is_gray = values < COLOR_FLAG
    channels = [np.where(is_gray, values, channel) for channel in _unpack_color(values)]
    palette = np.stack(channels, axis=1).astype(np.uint8)
    return Image.fromarray(palette[labels])


def infer_mask_encoding(values_of_mask: Mapping[Mask, set[int]], num_classes: int | None) -> MaskEncoding:
    """Return the encoding that explains the values in all masks, given the number of classes if it is known."""
    values = sorted(set().union(*values_of_mask.values()))
    if values == [0] and num_classes is None:
        raise DataError("Every mask is empty. Check that the masks' folder holds the right files.")
    highest = values[-1]
    is_lossy = any(file.suffix.lower() in (".jpg", ".jpeg") for mask in values_of_mask for file in mask.files)
    is_binary = all(found <= {0, 1} or found <= {0, 255} for found in values_of_mask.values())
    are_indices = highest < MAX_CLASSES and not is_lossy
    has_colors = highest >= COLOR_FLAG
    max_distinct = MAX_CLASSES if are_indices or has_colors else MAX_GRAY_LEVELS
    has_soft_edges = is_lossy or len(values) > max_distinct

    if num_classes is None:
        if is_binary:
            return MaskEncoding(threshold=0)
        if has_soft_edges or len(values) == 2:
            return _two_class_encoding(values_of_mask, values)
    elif num_classes == 2:
        if is_binary or are_indices:
            return MaskEncoding(threshold=0)
        return _two_class_encoding(values_of_mask, values)

    if are_indices:
        num_indices = num_classes or highest + 1
        if highest < num_indices:
            return MaskEncoding(tuple(range(num_indices)))
    if num_classes == len(values) or (num_classes is None and has_colors):
        return MaskEncoding(tuple(values))

    shown = ", ".join(_format_value(value) for value in values[:12])
    if len(values) > 12:
        shown += ", ..."
    raise DataError(
        f"The masks hold {len(values)} values ({shown}). Pass --classes {len(values)} if each is a class, "
        "or --classes 2 if they are the soft edges of one."
    )


def _two_class_encoding(values_of_mask: Mapping[Mask, set[int]], values: list[int]) -> MaskEncoding:
    """Put the threshold halfway between the darkest and the brightest value, unless that inverts or erases masks."""
    brightness = _brightness(np.array(values))
    if len(values) == 2 and brightness[0] >= brightness[1]:  # An example is red on white.
        return MaskEncoding(tuple(values))
    if len(values) > 1 and brightness.min() == brightness.max():
        raise DataError("The masks' colours are all equally bright, so none is the background. Draw them on black.")
    threshold = float(brightness.min() + brightness.max()) / 2
    masks_with_ones = [mask for mask, found in values_of_mask.items() if found - {255} == {0, 1}]
    if threshold > 1 and masks_with_ones:
        raise DataError(
            f"{masks_with_ones[0]} has the value 1, but the masks' values reach {brightness.max()}, so it would count "
            "as background. Give the foreground one value in all masks. No value can mark pixels to ignore."
        )
    return MaskEncoding(threshold=threshold)


def _read_mask(mask: Mask) -> np.ndarray:
    """Return a mask's values, with its halves merged if it has two."""
    halves = [_read_values(file) for file in mask.files]
    if len({half.shape for half in halves}) > 1:
        raise ValueError("the halves differ in size")
    return np.maximum.reduce(halves)


def _read_values(file: Path) -> np.ndarray:
    """Return one number for each pixel: its gray level, its palette index or its packed color."""
    image = open_image(file)
    if isinstance(image, Image.Image) and (len(image.getbands()) > 1 or _has_arbitrary_indices(image)):
        pixels = _visible_pixels(image)
    else:
        pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim == 3 and pixels.shape[2] == 3:
        red, green, blue = pixels.astype(np.int64).transpose(2, 0, 1)
        is_gray = (red == green) & (red == blue)
        packed = COLOR_FLAG | (red << 16) | (green << 8) | blue
        return np.where(is_gray, red, packed)
    if pixels.ndim != 2 or (pixels < 0).any() or (pixels != np.round(pixels)).any():
        raise ValueError("a mask must be one plane of whole numbers, none negative")
    return pixels.astype(np.int64)


def _visible_pixels(image: Image.Image) -> np.ndarray:
    """Return an image's colors, with black for transparent pixels, which are background."""
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3:]
    visible = rgba[..., :3] * (alpha > 127)
    if visible.any() or alpha.all():
        return visible
    return alpha  # Everything is black, so the shape was drawn in the alpha channel alone.


def _has_arbitrary_indices(image: Image.Image) -> bool:
    """Return whether a palette only saves space and does not number classes, so index 0 need not be the background."""
    if image.mode != "P":
        return False
    image = image.copy()
    image.apply_transparency()
    palette = np.reshape(image.getpalette("RGBA") or [0, 0, 0, 0], (-1, 4))
    colors = palette[:, :3]
    alpha = palette[:, 3]
    if not alpha.all():  # The transparent entry is the background.
        return bool(alpha[0] > 0)
    starts_with_black = not colors[0].any()
    is_gray = (colors == colors[:, :1]).all()
    rest_is_black = not colors[1:].any()
    return not starts_with_black and bool(is_gray or rest_is_black)


def _unpack_color(values: np.ndarray) -> list[np.ndarray]:
    """Return the red, green and blue of packed colors."""
    return [(values >> 16) & 255, (values >> 8) & 255, values & 255]


def _brightness(values: np.ndarray) -> np.ndarray:
    """Return gray levels as they are, and the brightest channel of each color."""
    brightest_channel = np.maximum.reduce(_unpack_color(values))
    return np.where(values >= COLOR_FLAG, brightest_channel, values)


def _format_value(value: int) -> str:
    if value >= COLOR_FLAG:
        return f"#{value - COLOR_FLAG:06x}"
    return str(value)


def _parse_value(name: str) -> int:
    if name[0] == "#":
        return COLOR_FLAG | int(name[1:], 16)
    return int(name)
