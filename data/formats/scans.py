"""Finding and decoding volumes: NIfTI and its relatives through nibabel, and stacks in `.npy` files."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import DataError
from ..files.folders import entries, subfolders
from .arrays import Stored, read_array
from .limits import require_within

Shape = tuple[int, int, int]

SUFFIX = re.compile(r"\.(nii|nii\.gz|mgz|mgh|hdr|hdr\.gz|npy)$", re.IGNORECASE)
NOT_SCANS = re.compile(r"derivatives|sourcedata|(labels?|masks?|segs?|segmentations?)(tr|ts)?", re.IGNORECASE)
NOT_A_SCAN = re.compile(r"[_-](mask|brainmask|seg|dseg|label)$", re.IGNORECASE)
BIDS_SUBJECT = re.compile(r"(?<![A-Za-z0-9])sub-[A-Za-z0-9]+")
TRAILER = ("x", "y", "z", "lowest", "highest", "not finite")


class Scan(NamedTuple):
    file: Path
    row: int | None = None  # in a stack

    def __str__(self) -> str:
        return str(self.file) if self.row is None else f"{self.file}[{self.row}]"

    @property
    def stem(self) -> str:
        return SUFFIX.sub("", self.file.name)


def find_scans(root: Path, pattern: str | None) -> list[Scan]:
    """Without a `pattern`, masks are passed over, and a BIDS tree gives its T1w scans, or else all in `anat`."""
    files = [root] if root.is_file() else list(_volumes_under(root, everywhere=pattern is not None))
    if pattern is not None:
        files = [file for file in files if file.match(pattern)]
    elif root.is_dir():
        files = [file for file in files if not NOT_A_SCAN.search(Scan(file).stem)]
        if any(BIDS_SUBJECT.fullmatch(folder.name) for folder in subfolders(root)):
            anatomical = [file for file in files if file.parent.name == "anat"] or files
            files = [file for file in anatomical if Scan(file).stem.endswith("_T1w")] or anatomical
    if not files:
        matching = f" that match {pattern!r}" if pattern else ""
        raise DataError(f"Found no volumes{matching} in {root}. Expected .nii, .nii.gz, .mgz, .hdr or .npy files.")
    return [Scan(file, row) for file in files for row in _rows(file)]


def decode_scan(scan: Scan, *, size: Shape) -> np.ndarray:
    """The voxels, stretched to `size`, standardised and flattened, and after them the numbers of `TRAILER`."""
    voxels = _read(scan)
    while voxels.ndim > 3 and voxels.shape[-1] == 1:
        voxels = voxels[..., 0]
    if voxels.ndim != 3 or not voxels.size:
        raise ValueError(f"has the shape {voxels.shape}, not three axes. Save one volume of it, or their mean")
    bad = ~np.isfinite(voxels)
    voxels = np.where(bad, voxels[~bad].min() if not bad.all() else 0, voxels)
    return np.append(fit(voxels, size), np.array([*voxels.shape, voxels.min(), voxels.max(), bad.sum()], np.float32))


def fit(voxels: np.ndarray, size: Shape) -> np.ndarray:
    """Resize with antialiasing, and standardise. A constant volume becomes zeros."""
    if voxels.min() == voxels.max():
        return np.zeros(size, np.float32)
    volume = torch.from_numpy(np.ascontiguousarray(voxels, np.float64))
    for side in size:  # each pass resizes the first axis and moves it to the end, since torch antialiases only in 2D
        rows = volume.movedim(0, -1)
        volume = F.interpolate(rows[None], (rows.shape[1], side), mode="bilinear", antialias=True)[0]
    return ((volume - volume.mean()) / volume.std(correction=0).clamp(min=1e-300)).float().numpy()


def _volumes_under(folder: Path, everywhere: bool) -> Iterator[Path]:
    for path in entries(folder):
        if path.is_dir() and (everywhere or not NOT_SCANS.fullmatch(path.name)):
            yield from _volumes_under(path, everywhere)
        elif not path.is_dir() and SUFFIX.search(path.name):
            yield path


def _rows(file: Path) -> range | list[None]:
    if file.suffix.lower() != ".npy":
        return [None]
    try:
        shape = read_array(Stored(file)).shape
    except (OSError, ValueError, EOFError):
        return [None]  # decoding will say why
    return range(shape[0]) if len(shape) > 3 else [None]


def _read(scan: Scan) -> np.ndarray:
    if scan.file.suffix.lower() == ".npy":
        stack = read_array(Stored(scan.file))
        require_within((own := stack if scan.row is None else stack[scan.row]).size, "voxels")
        voxels = np.asarray(own, np.float64)
        return voxels[0] if voxels.ndim == 4 and len(voxels) == 1 else voxels
    import nibabel

    image: Any = nibabel.load(scan.file)
    require_within(math.prod(map(int, image.shape)), "voxels")
    return nibabel.as_closest_canonical(image).get_fdata()  # axes run to the right, the front and the top
