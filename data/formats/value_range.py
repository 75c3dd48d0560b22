"""Bringing images that are deeper than 8 bits to the scale from 0 to 255, by one range for the whole set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Range = tuple[float, float]  # The values that become 0 and 255.

TRIMMED_SHARE = 0.001  # So many of an image's pixels may be faulty.
OUTLYING_IMAGES = 1  # In percent, so many of a set's images may be.
MARGIN = 0.25  # An extreme is no outlier if it lies within this share of the range.


class Extremes(NamedTuple):
    """An image's lowest and highest value, and the same without stray pixels."""

    lowest: float
    highest: float
    low: float
    high: float


def find_extremes(pixels: np.ndarray) -> Extremes:
    """`pixels` is (height, width, ...). A hot pixel stands alone, while even a small object covers 2x2 pixels."""
    last = pixels.size - 1
    trimmed = min(max(1, int(TRIMMED_SHARE * pixels.size)), last // 2)
    ordered = np.partition(pixels, (trimmed, last - trimmed), axis=None)
    low = ordered[trimmed]
    high = ordered[last - trimmed]
    if min(pixels.shape[:2]) > 1:
        rows = np.maximum(pixels[:-1], pixels[1:])
        low = min(low, np.maximum(rows[:, :-1], rows[:, 1:]).min())
        rows = np.minimum(pixels[:-1], pixels[1:])
        high = max(high, np.minimum(rows[:, :-1], rows[:, 1:]).max())
    return Extremes(float(pixels.min()), float(pixels.max()), float(low), float(high))


def robust_range(images: Sequence[Extremes]) -> Range:
    """Return the range of a set of images. Only values that lie far outside the others are left out."""
    lowest, highest, lows, highs = np.array(images).T
    low = np.percentile(lows, OUTLYING_IMAGES, method="lower")
    high = np.percentile(highs, 100 - OUTLYING_IMAGES, method="higher")
    if low == high:  # There is nothing but single pixels on a plain ground.
        return float(lowest.min()), float(highest.max())
    margin = MARGIN * (high - low)
    low = lowest[lowest >= low - margin].min(initial=low)
    high = highest[highest <= high + margin].max(initial=high)
    return float(low), float(high)


def scale(pixels: np.ndarray, value_range: Range | None) -> np.ndarray:
    """Return an image on the scale from 0 to 255. One of 8 bits already is.

    With a `value_range`, the result is float32, so that an image that fills little of that range keeps its detail.
    Without one, the image is stretched by its own range, and the result is uint8.
    """
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    low, high = value_range or (values.min(), values.max())
    values -= low
    values *= 255
    values /= (high - low) or 1
    if value_range:
        return values.clip(0, 255, out=values).astype(np.float32)
    return values.round().astype(np.uint8)
