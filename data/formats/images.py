"""Image files as 8-bit arrays (channels, height, width)."""

import re
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import tally
from . import arrays, dicom
from .limits import LIMITS, require_within

PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES = PICTURES | arrays.SUFFIXES | dicom.SUFFIXES
Size = tuple[int, int]


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES or dicom.is_dicom(file)


def stem_of(file: Path) -> str:
    return file.stem if file.suffix.lower() in SUFFIXES else file.name


def open_image(file: Path) -> Image.Image | np.ndarray:
    """Upright. An array has its channels, if any, last."""
    if dicom.is_dicom(file):
        return dicom.read_dicom(file)
    if file.suffix.lower() in arrays.SUFFIXES:
        pixels = arrays.read_array(arrays.Stored(file))
        if pixels.ndim not in (2, 3) or not pixels.size:
            raise ValueError(f"expected (height, width) or (height, width, channels), not {pixels.shape}")
        pixels = np.moveaxis(pixels, arrays.channel_axis(pixels.shape), 2) if pixels.ndim == 3 else pixels
        require_within(pixels.shape[0] * pixels.shape[1], "pixels")
        return pixels
    try:
        with Image.open(file) as image:
            require_within(image.width * image.height, "pixels")
            if image.format != "MPO" and (pages := getattr(image, "n_frames", 1)) > 1:  # a camera's JPEG, with previews
                raise ValueError(f"it holds {pages} pages or frames. Save the one that you want")
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise ValueError(f"it has too many pixels: the limit is {LIMITS['pixels']:,}") from None
    except UnidentifiedImageError:
        raise ValueError("it is not an image that Pillow knows") from None


def read_planes(file: Path) -> np.ndarray:
    """An image at its own size."""
    return np.atleast_3d(arrays.to_bytes(_pixels(file))).transpose(2, 0, 1)


def place(native: Size, size: Size, margin: int | None) -> tuple[slice, slice]:
    """The rows and columns of `size` that an image fills: all or, with a `margin`, as many as keep its proportions."""
    if margin is None:
        return slice(0, size[0]), slice(0, size[1])
    scale = min((side - 2 * margin) / own for side, own in zip(size, native, strict=True))
    height, width = (max(1, round(scale * own)) for own in native)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    return slice(top, top + height), slice(left, left + width)


def resized(
    plane: np.ndarray, size: Size, margin: int | None, how: Image.Resampling, equalize: bool = False
) -> np.ndarray:
    result = np.zeros(size, plane.dtype)
    filled = result[place(plane.shape, size, margin)]
    image = Image.fromarray(plane).resize(filled.shape[::-1], how)
    filled[...] = ImageOps.equalize(image) if equalize else image
    return result


def fit(planes: np.ndarray, size: Size, channels: int, equalize: bool = False, margin: int | None = None) -> np.ndarray:
    """Resize an image, turn grey to colour or back as need be, and optionally equalise each channel."""
    if (len(planes), channels) == (3, 1):
        planes = np.asarray(Image.fromarray(planes.transpose(1, 2, 0)).convert("L"))[None]
    if fault := misfit(len(planes), channels):
        raise ValueError(fault)
    fitted = np.stack([resized(plane, size, margin, Image.Resampling.BILINEAR, equalize) for plane in planes])
    return fitted.repeat(channels // len(fitted), axis=0)


def misfit(own: int, channels: int) -> str | None:
    return None if own in (1, channels) or (own, channels) == (3, 1) else f"it has {own} channels, not {channels}"


def decode_image(
    file: Path, size: Size, channels: int, equalize: bool = False, margin: int | None = None
) -> np.ndarray:
    return fit(read_planes(file), size, channels, equalize, margin)


def measure_image(file: Path) -> np.ndarray:
    """Channels, height, width, and the lowest and highest value. Grey that is stored as colour is one channel."""
    pixels = np.atleast_3d(_pixels(file))
    if not np.isfinite(extremes := [pixels.min(), pixels.max()]).all():
        raise ValueError("it holds NaN or infinite values")
    grey = pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all()
    return np.array([1 if grey else pixels.shape[2], *pixels.shape[:2], *extremes], np.float64)


def commonest_size(measures: Collection[list[float]]) -> Size:
    return Counter((int(row[1]), int(row[2])) for row in measures).most_common(1)[0][0]


def describe_images(measures: Collection[list[float]]) -> dict[str, str]:
    return {
        "sizes": tally(f"{channels:.0f}x{height:.0f}x{width:.0f}" for channels, height, width, *_ in measures),
        "values": f"{min(row[3] for row in measures):g} to {max(row[4] for row in measures):g}",
    }


def _pixels(file: Path) -> np.ndarray:
    image = open_image(file)
    if isinstance(image, np.ndarray) or image.mode.startswith(("I", "F")):
        return np.asarray(image)
    pixels = np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    low = _low_bytes(file) if image.mode in ("RGB", "RGBA") else None
    return pixels if low is None else pixels.astype(np.uint16) << 8 | low


def _low_bytes(file: Path) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour. Told the wrong byte order, it gives the low one."""
    with Image.open(file) as image:
        tiles: list[Any] = [tile for tile in image.tile if tile.args]
        layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
        if not layouts or not (deep := re.fullmatch("(RGBA?;16)([BLN])", str(layouts[0][0]))):
            return None
        wrong = deep[1] + {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[deep[2]]
        image.tile = [tile._replace(args=(wrong, *own[1:])) for tile, own in zip(tiles, layouts, strict=True)]
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
