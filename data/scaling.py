"""Choosing the value range of a set of images. A run stores it, so that `eval` and `predict` scale in the same way."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .files.cache import decode_readable
from .formats.dicom import has_window, is_dicom, open_dicom
from .formats.images import ImageSource, ValueRanges, deep_extremes, files_of
from .formats.value_range import Extremes, robust_range

# "auto" finds the range of the training images, and no ranges stretch each image by its own.
RangeChoice = Literal["auto"] | ValueRanges

FAINT_SHARE = 0.01  # An image is faint if it fills less of the range than this.
SET_RANGE_CORRECTION = "Images deeper than 8 bits are now scaled by one range for the set, and not each by its own."
DICOM_CORRECTIONS = (
    "DICOM images with a window or a palette now keep the brightness that it gives them, and are not stretched.",
    "DICOM files without a preamble are now read.",
)


@dataclass(frozen=True)
class Scaling:
    """The `ranges` to decode a set with, and what they add to the fields of `Parts` with the same names."""

    ranges: ValueRanges = ()
    remarks: Sequence[str] = ()
    corrections: Sequence[str] = ()

    @property
    def description(self) -> str:
        if not self.ranges:
            return ""
        return ", scaled from " + " and ".join(f"{low:g} to {high:g}" for low, high in self.ranges)


def stored_ranges(facts: Mapping[str, Any]) -> ValueRanges:
    """Return the ranges that a model was trained with. It has none if it has only seen images of 8 bits."""
    return tuple((low, high) for low, high in facts.get("value_ranges", ()))


def choose_scaling(
    choice: RangeChoice, train: Sequence[ImageSource], measures: Mapping[Any, Sequence[float]]
) -> Scaling:
    """`measures` has the result of `measure_image` for the `train` images, and for those of the other splits."""
    extremes_by_file: dict[int, list[Extremes]] = defaultdict(list)
    for image in train:
        for index, extremes in deep_extremes(measures[image]).items():
            extremes_by_file[index].append(extremes)

    remarks = []
    if choice != "auto":
        ranges = tuple(choice)
    elif extremes_by_file:
        files = range(len(files_of(train[0])))
        ranges = tuple(robust_range(extremes_by_file.get(index) or [Extremes(0, 255, 0, 255)]) for index in files)
    else:
        ranges = ()
    if ranges and extremes_by_file:
        first_file = min(extremes_by_file)
        remarks = _remark_on_misfits(extremes_by_file[first_file], *ranges[first_file % len(ranges)])

    corrections = [SET_RANGE_CORRECTION] if ranges else []
    corrections += _dicom_corrections([file for image in measures for file in files_of(image)])
    return Scaling(ranges, remarks, corrections)


def _remark_on_misfits(images: Sequence[Extremes], low: float, high: float) -> list[str]:
    """The scale of MRI, for one, is arbitrary, and may differ by orders of magnitude from one scanner to the next."""
    spans = [min(image.highest, high) - max(image.lowest, low) for image in images if image.lowest < image.highest]
    num_faint = sum(span < FAINT_SHARE * (high - low) for span in spans)
    if 10 * num_faint <= len(images):
        return []
    return [
        f"{num_faint} of {len(images)} images fill less than {FAINT_SHARE:.0%} of the range from {low:g} to {high:g}. "
        "If their values are in different units, pass --value-range each to stretch each image by its own range."
    ]


def _dicom_corrections(files: Sequence[Path]) -> list[str]:
    dicom_files = [file for file in files if is_dicom(file)]
    if not dicom_files:
        return []
    traits, _ = decode_readable(dicom_files, _read_traits)
    applies = traits.values.reshape(-1, len(DICOM_CORRECTIONS)).sum(0)
    return list(compress(DICOM_CORRECTIONS, applies))


def _read_traits(file: Path) -> np.ndarray:
    """Return which of the `DICOM_CORRECTIONS` apply to a file."""
    scan = open_dicom(file, stop_before_pixels=True)
    has_palette = scan.get("PhotometricInterpretation") == "PALETTE COLOR"
    return np.array([has_window(scan) or has_palette, scan.preamble is None])
