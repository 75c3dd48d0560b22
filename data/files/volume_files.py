"""Listing the volumes of a segmentation dataset, so that they can be paired with their masks as images are."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import DataError
from ..folders import files_under
from ..formats import dicom, images, itk_volumes, scans
from ..formats.images import ImageSource, files_of
from ..formats.masked_scans import ScanFiles
from ..formats.scans import Scan
from .pairing import Listing, plain_name
from .sources import locate


class VolumeLister:
    """Takes the place of `list_images`. A DICOM series is listed under one path, which is its folder if it has one."""

    def __init__(self) -> None:
        self.series: dict[Path, Scan] = {}
        self.too_short: list[Path] = []  # A file of each series that has too few slices to be a volume.

    def __call__(self, root: Path) -> Listing:
        paths = list(files_under(root, scans.is_volume))
        folders_with_bare_mask = {path.parent for path in paths if not plain_name(path)}
        for scan in scans.find_series(root, "*", self.too_short):
            # A mask.nii.gz among the slices has no name but its folder's, so the series must not have one either.
            path = scan.file / "series" if scan.file in folders_with_bare_mask else scan.file
            self.series[path] = scan
            paths.append(path)
        return {path: path.parts[len(root.parts) : -1] for path in sorted(paths)}

    def scan_at(self, path: Path) -> Scan:
        scan = self.series.get(path, Scan(path))
        if scan.needs_itk:
            itk_volumes.require_simpleitk()
        return scan

    def is_alone_in_its_folder(self, path: Path) -> bool:
        """Whether a series is not listed under its folder's name, although that holds no other."""
        folder = self.series[path].slices[0].parent
        return path != folder and sum(scan.slices[0].parent == folder for scan in self.series.values()) == 1

    def scan_files(self, image: ImageSource, *, has_channels: bool) -> ScanFiles:
        paths = files_of(image)
        return ScanFiles(paths[0], tuple(map(self.scan_at, paths)), has_channels)


def holds_volumes(data: str, masks: Sequence[str] = ()) -> bool:
    """Return whether a dataset's masks are volumes. `masks` is the value of --masks.

    Slices outnumber the volumes that they were cut from, so a folder that has both holds images. DICOM and NumPy files
    can be either, and do not count.
    """
    if "volume" in map(_kind_of, masks):
        return True
    kinds: Counter[str] = Counter()
    with suppress(DataError):  # The reader will explain it.
        root = locate(data, {})
        named = [folder for name in masks if (folder := root / Path(name).expanduser()).is_dir()]
        for _, _, names in os.walk(named[0] if named else root, followlinks=True):
            kinds.update(_kind_of(name) for name in names if not name.startswith("."))
    return kinds["volume"] > kinds["image"]


def _kind_of(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122
    if suffix in images.SUFFIXES:
        return "either" if suffix in dicom.SUFFIXES or suffix == ".npy" else "image"
    return "volume" if scans.SUFFIX.search(name) else "other"
