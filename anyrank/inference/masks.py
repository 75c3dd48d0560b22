"""Post-processing a predicted mask, and showing a mask on its image."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from anyrank.trainers import UsageError
from anyrank.trainers.checkpoint.run_folder import write_file

TINTS = np.array([(0, 200, 80), (255, 120, 0), (40, 120, 255), (230, 0, 180), (250, 220, 0), (0, 220, 230)], np.uint8)
CLOSING_RADIUS = 0.015  # As a share of the mask's longer side.


def postprocess(labels: np.ndarray, components: int) -> np.ndarray:
    """Keep each class's largest connected `components` and close their gaps, as the uVAE's authors do with lungs."""
    try:
        from scipy import ndimage
    except ImportError:
        raise UsageError("--postprocess needs SciPy: pip install 'anyrank[postprocess]'.") from None
    radius = max(1, round(CLOSING_RADIUS * max(labels.shape)))
    border = radius + 1
    result = np.zeros_like(labels)
    for label in np.unique(labels[labels > 0]):
        component_of, _ = ndimage.label(labels == label)
        sizes = np.bincount(component_of.ravel())[1:]
        largest = 1 + np.argsort(-sizes, kind="stable")[:components]
        kept = np.isin(component_of, largest)

        # Morphological closing with a disc: first dilate, and then erode.
        dilated = ndimage.distance_transform_edt(~np.pad(kept, border)) <= radius
        eroded = ndimage.distance_transform_edt(dilated) > radius
        closed = eroded[(slice(border, -border),) * labels.ndim]
        result[kept | (closed & (result == 0))] = label
    return result


def overlay(planes: np.ndarray, labels: np.ndarray) -> Image.Image:
    """Return an 8-bit image (channels, height, width) with a tint on each foreground class."""
    if len(planes) != 3:
        planes = planes[:1]
    pixels = np.broadcast_to(planes, (3, *labels.shape)).transpose(1, 2, 0).copy()
    foreground = labels > 0
    tints = TINTS[(labels[foreground] - 1) % len(TINTS)]
    pixels[foreground] = 0.65 * pixels[foreground] + 0.35 * tints
    return Image.fromarray(pixels)


def save_png(image: Image.Image, file: Path) -> None:
    png = io.BytesIO()
    image.save(png, "PNG")
    write_file(file, png.getvalue())
