"""Mask files as one number for each pixel: its gray level, its palette index or its packed color."""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from .images import Size, open_image

COLOR_FLAG = 1 << 24  # This bit marks a value whose three lower bytes are red, green and blue.
PIXELS_AT_ONCE = 2**20  # A mask is worked on in pieces, so that a large one needs little more memory than itself.


class MaskSource(Protocol):
    """Mask files, or polygons."""

    def read(self) -> np.ndarray: ...


class Mask(NamedTuple):
    """The files of one mask: a single file, a left and a right half, or one for each object."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return " with ".join(str(file) for file in self.files)

    def read(self) -> np.ndarray:
        return reduce(_union, map(_read_values, self.files))


def _union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if first.shape != second.shape:
        raise ValueError("its files differ in size")
    union = np.maximum(first, second)
    # One file may have 0 and 1, and the other 0 and 255.
    lower, higher = sorted([first, second], key=np.max)
    if lower.max() == 1 and count_values(higher).keys() == {0, 255}:
        union[union == 1] = 255
    return union


class MaskSummary(NamedTuple):
    size: Size
    pixels: dict[int, int]  # How many pixels have each value.
    inner_pixels: dict[int, int]  # How many of those have that value to their right and below too.

    @classmethod
    def from_numbers(cls, numbers: list[int]) -> "MaskSummary":
        """Unpack the result of `summarize_mask`."""
        height, width, *rest = numbers
        values = rest[0::3]
        pixels = dict(zip(values, rest[1::3], strict=True))
        inner_pixels = dict(zip(values, rest[2::3], strict=True))
        return cls((height, width), pixels, inner_pixels)


def summarize_mask(mask: MaskSource) -> np.ndarray:
    """Return a `MaskSummary` as a flat array, which can be cached."""
    return summarize_values(mask.read())


def summarize_values(values: np.ndarray) -> np.ndarray:
    corner = values[:-1, :-1]
    is_inner = (corner == values[1:, :-1]) & (corner == values[:-1, 1:])
    pixels = count_values(values)
    inner_pixels = count_values(corner[is_inner])
    rows = [(value, pixels[value], inner_pixels[value]) for value in sorted(pixels)]
    return np.concatenate([values.shape, np.ravel(rows)], dtype=np.int64)


def count_values(values: np.ndarray) -> Counter[int]:
    flat = values.ravel()
    counts: Counter[int] = Counter()
    for start in range(0, len(flat), PIXELS_AT_ONCE):
        piece = flat[start : start + PIXELS_AT_ONCE]
        # A mask has long runs of one value, which are far quicker to count than its pixels.
        run_starts = np.flatnonzero(np.concatenate([[True], piece[1:] != piece[:-1]]))
        distinct, value_of_run = np.unique(piece[run_starts], return_inverse=True)
        numbers = np.bincount(value_of_run, weights=np.diff(run_starts, append=len(piece))).astype(np.int64)
        counts.update(dict(zip(distinct.tolist(), numbers.tolist(), strict=True)))
    return counts


def map_rows(function: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, dtype: type) -> np.ndarray:
    """Return `function(pixels)` as (height, width), computed for a few rows at a time."""
    height, width = pixels.shape[:2]
    result: np.ndarray = np.empty((height, width), dtype)
    rows_at_once = max(1, PIXELS_AT_ONCE // width)
    for top in range(0, height, rows_at_once):
        result[top : top + rows_at_once] = function(pixels[top : top + rows_at_once])
    return result


def _read_values(file: Path) -> np.ndarray:
    """Return one number for each pixel: its gray level, its palette index or its packed color."""
    image = open_image(file)
    if isinstance(image, Image.Image) and (len(image.getbands()) > 1 or _has_arbitrary_indices(image)):
        pixels = _visible_pixels(image)
    else:
        pixels = np.asarray(image)
    del image
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim == 3 and pixels.shape[2] == 3:
        return map_rows(_pack_colors, pixels, np.int32)
    if pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16):
        return pixels
    if pixels.ndim != 2 or (pixels < 0).any() or (pixels != np.round(pixels)).any():
        raise ValueError("a mask must be one plane of whole numbers, none negative")
    return pixels.astype(np.uint8 if pixels.max() < 256 else np.int64)


def _pack_colors(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = pixels.astype(np.int32).transpose(2, 0, 1)
    is_gray = (red == green) & (red == blue)
    packed = COLOR_FLAG | (red << 16) | (green << 8) | blue
    return np.where(is_gray, red, packed)


def _visible_pixels(image: Image.Image) -> np.ndarray:
    """Return an image's colors, with black for transparent pixels, which are background."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return np.asarray(image)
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


def pack_color(red: int, green: int, blue: int) -> int:
    """Return the value that a pixel of this color is read as."""
    if red == green == blue:
        return red
    return COLOR_FLAG | (red << 16) | (green << 8) | blue


def as_colors(values: np.ndarray) -> np.ndarray:
    """Return the red, green and blue of each value, on a new last axis."""
    channels = np.stack([(values >> 16) & 255, (values >> 8) & 255, values & 255], axis=-1)
    return np.where(values[..., None] >= COLOR_FLAG, channels, values[..., None])


def format_value(value: int) -> str:
    if value >= COLOR_FLAG:
        return f"#{value - COLOR_FLAG:06x}"
    return str(value)


def parse_value(text: str) -> int:
    if text[0] == "#":
        return pack_color(*bytes.fromhex(text[1:]))
    return int(text)
