"""Volumes and their masks, in the layouts that `files/layouts.py` lists for images."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from .errors import format_counts, remark_on
from .files.bad_files import BadFiles
from .files.cache import decode_once
from .files.layouts import NNUNET
from .files.segmentation_files import SegmentationFiles, find_pairs
from .files.sources import locate
from .files.volume_files import VolumeLister
from .formats.images import ImageSource
from .formats.mask_encoding import MaskEncoding, Summaries, class_indices
from .formats.masked_scans import (
    GRID_NUMBERS,
    Grid,
    MaskedScan,
    ScanFiles,
    ScanMeasure,
    VolumeMask,
    Window,
    decode_scan_at,
    measure_mask,
    measure_scan,
)
from .formats.masks import Mask, MaskSummary
from .formats.scans import BIDS_SUBJECT, NOT_FINITE_REMARK, TOO_SHORT_REMARK, format_sides, with_finite_values
from .full_size_masks import FullSizeMasks
from .patches import MaskedScans, Patches, decode_volume_mask
from .segmentation import SegmentationParts, parse_ignored
from .segmentation_survey import drop_bad_pairs, join_splits, settle_encoding
from .splitter import Splitter
from .splitting import Fold
from .subjects import NO_GROUPS, Grouping, tells_apart

AIR = -900  # In Hounsfield units. A channel that reaches this low in most scans is CT.
WINDOW_PERCENTILES = (0.5, 99.5)  # nnU-Net takes these of the foreground's values too.
PATCH_MULTIPLE = 8


@dataclass(frozen=True)
class VolumeSegmentationParts(SegmentationParts):
    """Its `shape` is that of a patch."""

    scans: MaskedScans = field(kw_only=True)
    windows: Sequence[Window] = field(kw_only=True)

    @property
    def spacing(self) -> Sequence[float]:
        return self.scans.spacing

    @property
    def facts(self) -> dict[str, Any]:
        windows = [window and list(window) for window in self.windows]
        return super().facts | {"spacing": list(self.spacing), "windows": windows}


@dataclass(frozen=True)
class _Case:
    """A scan that can be used, with a mask from each rater."""

    split: str
    scan: ScanFiles
    masks: tuple[Any, ...]
    measure: ScanMeasure


def load_volume_segmentation(
    data: str | Path,
    *,
    images: str | None = None,
    masks: Sequence[str] = (),
    size: Sequence[int] = (128, 128, 128),
    shrinks: bool = True,
    spacing: Sequence[float] | None = None,
    channels: int | None = None,
    classes: int | MaskEncoding | None = None,
    ignore_index: int | str | Sequence[int | str] = "auto",
    windows: Sequence[Window] | None = None,
    val_fraction: float = 0.2,
    fold: Fold | None = None,
    seed: int = 0,
    group: str | None = None,
    table: str | Path | None = None,
    skip_bad: bool = False,
) -> VolumeSegmentationParts:
    """Like `load_segmentation`. `size` is that of a patch, which `shrinks` to fit the median scan.

    Scans are resampled to `spacing`, which defaults to their median. `windows` has one for each channel, or one for
    all. By default, CT gets the range of its foreground, and any other channel none.
    """
    bad_files = BadFiles(skip_bad)
    root = locate(data, {})
    lister = VolumeLister()
    found = find_pairs(root, images, masks, bad_files, lister)
    case_of, summaries, spacing = _survey(found, lister, channels, spacing, bad_files)
    encoding = settle_encoding(found, summaries, classes, parse_ignored(ignore_index), bad_files)
    cases = [case_of[image] for image in join_splits(found)]

    train = [case for case in cases if case.split == "train"]
    channels = len(train[0].measure.lowest)
    windows = _choose_windows(train, encoding) if windows is None else list(windows) * (channels // len(windows))
    if shrinks:
        size = _fit_patch(size, np.median([case.measure.grid.shape_at(spacing) for case in train], axis=0))

    scans = _decode(cases, spacing, windows, encoding)
    patches = Patches(scans, [str(case.scan) for case in cases], size, encoding.ignore_index)
    rows = {split: np.flatnonzero([case.split == split for case in cases]) for split in found.pairs}
    splits = Splitter(val_fraction, seed, fold, group, table).split(
        {split: patches.select(its_rows) for split, its_rows in rows.items()},
        dict.fromkeys(rows, scans.voxels),
        root,
        known=[] if group == NO_GROUPS else _known_subjects(train, root),
        augmented=patches.at_random().select(rows["train"]),
    )

    description = (
        f"{data}: {channels}x{format_sides(size)} patches of volumes at {format_sides(spacing)} mm, "
        f"{_describe_windows(windows)}, {encoding}"
    )
    if len(scans.raters) > 1:
        description += f", {len(scans.raters)} raters"
    own_shapes = [case.measure.grid.shape for case in cases]
    return VolumeSegmentationParts(
        splits.train,
        splits.val,
        splits.test,
        shape=(channels, *size),
        classes=encoding.classes,
        description=description + splits.description,
        notes={"files": f"the masks are {found.source}", **_describe_scans(cases), "masks": str(encoding)},
        skipped=bad_files.causes,
        encoding=encoding,
        raters=len(scans.raters),
        has_channel_files=len(train[0].scan.scans) > 1,
        full_size_masks=FullSizeMasks.read([case.masks for case in cases], encoding, own_shapes),
        has_empty_masks=not all(encoding.has_objects(summaries[mask].pixels) for case in cases for mask in case.masks),
        remarks=[*found.remarks, *_remarks(cases, lister), *splits.remarks],
        scans=scans,
        windows=windows,
    )


def _survey(
    found: SegmentationFiles,
    lister: VolumeLister,
    channels: int | None,
    spacing: Sequence[float] | None,
    bad_files: BadFiles,
) -> tuple[dict[ImageSource, _Case], Summaries, tuple[float, ...]]:
    """Read every file once, and remove the pairs that cannot be used from `found`. Also return the spacing."""
    for pairs in found.pairs.values():
        for image, masks in pairs.items():
            pairs[image] = tuple(VolumeMask(lister.scan_at(cast(Mask, mask).files[0])) for mask in masks)
    has_channels = found.layout == NNUNET or (channels or 1) > 1  # Elsewhere, a fourth axis is more likely time.
    masks_of = join_splits(found)
    scan_of = {image: lister.scan_files(image, has_channels=has_channels) for image in masks_of}
    of_scan = bad_files.survey(list(scan_of.values()), measure_scan, has_channels=has_channels)
    of_mask = bad_files.survey([mask for masks in masks_of.values() for mask in masks], measure_mask)

    cases = {
        image: _Case(split, scan_of[image], masks, ScanMeasure.from_numbers(of_scan[scan_of[image]]))
        for split, pairs in found.pairs.items()
        for image, masks in pairs.items()
        if scan_of[image] in of_scan and all(mask in of_mask for mask in masks)
    }
    train = [case.measure for case in cases.values() if case.split == "train"]
    if not train:
        bad_files.settle(0)
    channels = channels or statistics.mode(len(measure.lowest) for measure in train)
    median_spacing = np.median([measure.grid.spacing for measure in train], axis=0)
    spacing = tuple(spacing or [float(f"{side:.5g}") for side in median_spacing])
    for image, case in cases.items():
        problems = [case.measure.grid.misfit(Grid.from_numbers(of_mask[mask]), mask) for mask in case.masks]
        for problem in filter(None, [*problems, case.measure.misfit(channels, spacing)]):
            bad_files.add(image, problem)
    drop_bad_pairs(found, bad_files)
    summaries = {mask: MaskSummary.from_numbers([*map(int, row[GRID_NUMBERS:])]) for mask, row in of_mask.items()}
    return cases, summaries, spacing


def _choose_windows(train: Sequence[_Case], encoding: MaskEncoding) -> list[Window]:
    """CT's values mean the same in every scan, so all get one window. Those of MRI do not."""
    is_ct = np.median([case.measure.lowest for case in train], axis=0) <= AIR
    if not is_ct.any():
        return [None] * len(is_ct)
    pairs = [MaskedScan(case.scan, case.masks[0]) for case in train]
    values = decode_once(pairs, _foreground_values, encoding=encoding).values
    if not len(values):
        return [None] * len(is_ct)
    lows, highs = np.percentile(values, WINDOW_PERCENTILES, axis=0).round().tolist()
    return [(low - 1, high + 1) if ct else None for ct, low, high in zip(is_ct, lows, highs, strict=True)]


def _foreground_values(pair: MaskedScan, *, encoding: MaskEncoding) -> np.ndarray:
    """Return the values (count, channels) of at most 10,000 evenly spaced foreground voxels."""
    volume, _ = pair.scan.read()
    labels = class_indices(pair.mask.read(), encoding).reshape(volume.voxels.shape[:3])
    voxels, _ = with_finite_values(volume.voxels)
    values = voxels[(labels >= encoding.has_background) & (labels < len(encoding.classes))]
    return values[:: 1 + len(values) // 10_000]


def _fit_patch(size: Sequence[int], median_shape: np.ndarray) -> tuple[int, ...]:
    """Sides are rounded up, so that the network can halve them a few times."""
    multiples = np.where(median_shape > PATCH_MULTIPLE / 2, PATCH_MULTIPLE, 1)
    return tuple(np.minimum(size, np.ceil(median_shape / multiples) * multiples).astype(int).tolist())


def _decode(
    cases: Sequence[_Case], spacing: Sequence[float], windows: Sequence[Window], encoding: MaskEncoding
) -> MaskedScans:
    voxels = decode_once([case.scan for case in cases], decode_scan_at, spacing=spacing, windows=windows)
    shapes = [case.measure.grid.shape_at(spacing) for case in cases]
    raters = []
    for masks in zip(*(case.masks for case in cases), strict=True):
        shape_of = dict(zip(map(str, masks), shapes, strict=True))
        raters.append(decode_once(masks, decode_volume_mask, shapes=shape_of, encoding=encoding))
    return MaskedScans(voxels, raters, shapes, spacing)


def _known_subjects(cases: Sequence[_Case], root: Path) -> list[Grouping]:
    paths = [str(case.scan).removeprefix(str(root)) for case in cases]
    groupings = [
        Grouping([case.scan.scans[0].patient or None for case in cases], "DICOM's PatientID"),
        Grouping([match[0] if (match := BIDS_SUBJECT.search(path)) else None for path in paths], "BIDS's sub- names"),
    ]
    return [grouping for grouping in groupings if tells_apart(grouping.subjects)]


def _describe_windows(windows: Sequence[Window]) -> str:
    if not any(windows):
        return "each standardized"
    return " and ".join(f"clipped from {each[0]:g} to {each[1]:g}" if each else "standardized" for each in windows)


def _describe_scans(cases: Sequence[_Case]) -> Mapping[str, str]:
    lowest = min(min(case.measure.lowest) for case in cases)
    highest = max(case.measure.highest for case in cases)
    return {
        "sizes": format_counts(format_sides(case.measure.grid.shape) for case in cases),
        "spacing": format_counts(f"{format_sides(case.measure.grid.spacing.round(2).tolist())} mm" for case in cases),
        "values": f"{lowest:g} to {highest:g}",
    }


def _remarks(cases: Sequence[_Case], lister: VolumeLister) -> list[str]:
    not_finite = [f"{case.scan} ({case.measure.num_not_finite})" for case in cases if case.measure.num_not_finite]
    too_short = sorted(set(map(str, lister.too_short)))
    remarks = remark_on(not_finite, NOT_FINITE_REMARK)
    return remarks + remark_on(too_short, TOO_SHORT_REMARK)
