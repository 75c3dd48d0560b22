"""Showing a volume as three slices."""

from collections.abc import Sequence

import numpy as np

from anyrank.data.formats.masked_scans import resize_labels

SIDE = 128


def three_slices(
    scan: np.ndarray, masks: Sequence[np.ndarray], spacing: Sequence[float], ignore_index: int | None = None
) -> list[np.ndarray]:
    """Return 8-bit pictures of a scan (channels, x, y, z) and of its `masks`, with true proportions.

    Each has a sagittal, a coronal and an axial slice side by side: those in which the first mask has most foreground.
    """
    is_foreground = (masks[0] > 0) & (masks[0] != ignore_index)
    counts = [is_foreground.sum(tuple({0, 1, 2} - {axis})) for axis in range(3)]
    indices = [int(count.argmax()) if count.any() else len(count) // 2 for count in counts]
    extents = np.multiply(scan.shape[1:], spacing)
    sides = np.maximum(1, np.round(SIDE * extents / extents.max())).astype(int)

    def draw(volume: np.ndarray, fill: float) -> np.ndarray:
        tiles = np.full((3, SIDE, SIDE), fill, volume.dtype)
        for axis, index in enumerate(indices):
            plane = np.rot90(resize_labels(volume.take(index, axis), np.delete(sides, axis).tolist()))
            top, left = (SIDE - np.array(plane.shape)) // 2
            tiles[axis, top : top + plane.shape[0], left : left + plane.shape[1]] = plane
        return np.hstack(list(tiles))

    values = draw(scan[0], np.nan).astype(np.float32)
    low, high = np.nanpercentile(values, [1, 99])
    levels = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    return [(255 * levels).astype(np.uint8), *(draw(mask, 0) for mask in masks)]
