"""Image files as arrays (channels, height, width) from 0 to 255. A "plane" is one channel of an image.

The arrays are uint8. Only an image that is deeper than 8 bits, and is scaled by a value range, is float32.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import format_counts
from . import arrays, dicom, scans
from .limits import LIMITS, require_within
from .value_range import Extremes, Range, find_extremes, scale

PILLOW_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES = PILLOW_SUFFIXES | arrays.SUFFIXES | dicom.SUFFIXES
Size = tuple[int, int]
ValueRanges = Sequence[Range]  # One for each file of an image, and so just one unless it has `ChannelFiles`.
LUMA = np.array([0.299, 0.587, 0.114])  # Pillow's weights of red, green and blue in gray.
MEASURED = 5  # See `measure_image`.


class ChannelFiles(NamedTuple):
    """An image that has a file for each of its channels, as in nnU-Net."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.files[0])


ImageSource = Path | ChannelFiles


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES or dicom.is_dicom(file)


def stem_of(file: Path) -> str:
    """Return a file's name without the suffix of an image or a volume. A DICOM name such as 1.2.840.7 stays whole."""
    return file.stem if file.suffix.lower() in SUFFIXES else scans.SUFFIX.sub("", file.name)


def open_image(file: Path) -> Image.Image | np.ndarray:
    """Return an image, turned upright by its EXIF orientation. An array has its channels, if any, last."""
    if dicom.is_dicom(file):
        return dicom.read_dicom(file)
    if file.suffix.lower() in arrays.SUFFIXES:
        pixels = arrays.read_array(arrays.Stored(file))
        if pixels.ndim not in (2, 3) or not pixels.size:
            raise ValueError(f"expected (height, width) or (height, width, channels), not {pixels.shape}")
        if pixels.ndim == 3:
            pixels = np.moveaxis(pixels, arrays.channel_axis(pixels.shape), 2)
        require_within(pixels.shape[0] * pixels.shape[1], "pixels")
        return pixels
    try:
        with Image.open(file) as image:
            require_within(image.width * image.height, "pixels")
            if image.format != "MPO":  # An MPO is a camera's JPEG, whose other frames are only previews.
                pages = getattr(image, "n_frames", 1)
                if pages > 1:
                    raise ValueError(f"it holds {pages} pages or frames. Save the one that you want")
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise ValueError(f"it has too many pixels: the limit is {LIMITS['pixels']:,}") from None
    except UnidentifiedImageError:
        raise ValueError("it is not an image that Pillow knows") from None


def read_planes(file: ImageSource, value_ranges: ValueRanges = ()) -> np.ndarray:
    """Return an image at its original size. Without `value_ranges`, a deep one is stretched by its own range."""
    parts = []
    for index, pixels in enumerate(_read_parts(file)):
        value_range = value_ranges[index % len(value_ranges)] if value_ranges else None
        parts.append(scale(pixels, value_range).transpose(2, 0, 1))
    return np.concatenate(parts)


def _read_parts(file: ImageSource) -> list[np.ndarray]:
    """Return (height, width, channels) for each file of an image."""
    parts = [np.atleast_3d(_read_pixels(part)) for part in files_of(file)]
    if len({part.shape[:2] for part in parts}) > 1:
        raise ValueError("the files of its channels differ in size")
    return parts


def files_of(image: ImageSource) -> tuple[Path, ...]:
    return image.files if isinstance(image, ChannelFiles) else (image,)


def place(native: Size, size: Size, margin: int | None) -> tuple[slice, slice]:
    """Return the rows and columns of `size` that an image of the `native` size fills.

    Without a `margin` it fills all of them. With one, it keeps its aspect ratio and is centered.
    """
    if margin is None:
        return slice(0, size[0]), slice(0, size[1])
    scale = min((size[0] - 2 * margin) / native[0], (size[1] - 2 * margin) / native[1])
    height = max(1, round(scale * native[0]))
    width = max(1, round(scale * native[1]))
    top = (size[0] - height) // 2
    left = (size[1] - width) // 2
    return slice(top, top + height), slice(left, left + width)


def resize_plane(
    plane: np.ndarray, size: Size, margin: int | None, resample: Image.Resampling, equalize: bool = False
) -> np.ndarray:
    """Return an array of `size` with the resized plane where `place` puts it, and zeros around it."""
    result = np.zeros(size, plane.dtype)
    rows, columns = place(plane.shape, size, margin)
    height, width = result[rows, columns].shape
    image = Image.fromarray(plane).resize((width, height), resample)
    if equalize:
        image = ImageOps.equalize(Image.fromarray(scale(np.asarray(image), value_range=None)))
    result[rows, columns] = image
    return result


def fit(planes: np.ndarray, size: Size, channels: int, equalize: bool = False, margin: int | None = None) -> np.ndarray:
    """Resize an image, convert between grayscale and color if necessary, and optionally equalize each channel."""
    if len(planes) == 3 and channels == 1 and planes.dtype != np.uint8:
        planes = (LUMA[:, None, None] * planes).sum(0, keepdims=True).astype(np.float32)
    elif len(planes) == 3 and channels == 1:
        gray = Image.fromarray(planes.transpose(1, 2, 0)).convert("L")
        planes = np.asarray(gray)[None]
    problem = misfit(len(planes), channels)
    if problem:
        raise ValueError(problem)
    resized = np.stack([resize_plane(plane, size, margin, Image.Resampling.BILINEAR, equalize) for plane in planes])
    return resized.repeat(channels // len(resized), axis=0)


def misfit(image_channels: int, channels: int) -> str | None:
    """Return why `fit` cannot bring an image to this number of `channels`, or None if it can."""
    is_color_to_gray = image_channels == 3 and channels == 1
    if image_channels in (1, channels) or is_color_to_gray:
        return None
    return f"it has {image_channels} channels, not {channels}"


def decode_image(
    file: ImageSource,
    size: Size,
    channels: int,
    equalize: bool = False,
    margin: int | None = None,
    value_ranges: ValueRanges = (),
) -> np.ndarray:
    planes = fit(read_planes(file, value_ranges), size, channels, equalize, margin)
    return planes.astype(np.float32) if value_ranges else planes  # A deep set may hold images of 8 bits too.


def measure_image(file: ImageSource) -> np.ndarray:
    """Return channels, height, width, and the lowest and highest value. Gray stored as RGB counts as one channel.

    After these `MEASURED` numbers come the `Extremes` of each of the image's files, which are NaN for one of 8 bits.
    """
    parts = _read_parts(file)
    lowest = np.min([part.min() for part in parts])
    highest = np.max([part.max() for part in parts])
    if not np.isfinite([lowest, highest]).all():
        raise ValueError("it holds NaN or infinite values")
    first = parts[0]
    channels = sum(part.shape[2] for part in parts)
    if len(parts) == 1 and channels == 3 and (first == first[..., :1]).all():
        channels = 1
    numbers = [channels, *first.shape[:2], lowest, highest]
    for part in parts:
        numbers += [np.nan] * len(Extremes._fields) if part.dtype == np.uint8 else find_extremes(part)
    return np.array(numbers, np.float64)


def deep_extremes(measure: Sequence[float]) -> dict[int, Extremes]:
    """Return the extremes in a result of `measure_image`, by the index of each file that is deeper than 8 bits."""
    step = len(Extremes._fields)
    rows = [measure[start : start + step] for start in range(MEASURED, len(measure), step)]
    return {index: Extremes(*row) for index, row in enumerate(rows) if not math.isnan(row[0])}


def most_channels(measures: Collection[list[float]]) -> int:
    """Return the largest number of channels among the results of `measure_image`."""
    return max((int(channels) for channels, *_ in measures), default=1)


def most_common_size(measures: Collection[list[float]]) -> Size:
    """Return the most common (height, width) among the results of `measure_image`."""
    counts = Counter((int(height), int(width)) for _, height, width, *_ in measures)
    size, _ = counts.most_common(1)[0]
    return size


def describe_images(measures: Collection[list[float]]) -> dict[str, str]:
    """Return notes on the sizes and the values among the results of `measure_image`."""
    sizes = [f"{channels:.0f}x{height:.0f}x{width:.0f}" for channels, height, width, *_ in measures]
    lowest = min(low for _, _, _, low, *_ in measures)
    highest = max(high for _, _, _, _, high, *_ in measures)
    return {"sizes": format_counts(sizes), "values": f"{lowest:g} to {highest:g}"}


def _read_pixels(file: Path) -> np.ndarray:
    """Return (height, width) or (height, width, channels), at the file's full bit depth."""
    image = open_image(file)
    if isinstance(image, np.ndarray) or image.mode.startswith(("I", "F")):  # These modes are deeper than 8 bits.
        return np.asarray(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    pixels = np.asarray(image.convert(mode))
    if image.mode in ("RGB", "RGBA"):
        low_bytes = _read_low_bytes(file)
        if low_bytes is not None:
            return (pixels.astype(np.uint16) << 8) | low_bytes
    return pixels


def _read_low_bytes(file: Path) -> np.ndarray | None:
    """Return the low byte of each value of a 16-bit color image, or None for any other image.

    Pillow keeps only the high byte of 16-bit color. When it is told the wrong byte order, it keeps the low one.
    """
    with Image.open(file) as image:
        tiles: list[Any] = [tile for tile in image.tile if tile.args]
        if not tiles:
            return None
        # A decoder's first argument is the raw mode, which ends in the byte order: Big, Little or Native.
        tile_args = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
        match = re.fullmatch("(RGBA?;16)([BLN])", str(tile_args[0][0]))
        if not match:
            return None
        layout, byte_order = match.groups()
        is_little_endian = byte_order == "L" or (byte_order == "N" and sys.byteorder == "little")
        wrong_mode = layout + ("B" if is_little_endian else "L")
        image.tile = [tile._replace(args=(wrong_mode, *args[1:])) for tile, args in zip(tiles, tile_args, strict=True)]
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
