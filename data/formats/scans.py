"""Finding and decoding volumes: NIfTI and its relatives through nibabel, stacks in `.npy` files, and ITK's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import DataError
from ..folders import entries, subfolders
from . import itk_volumes
from .arrays import Stored, read_array
from .dicom import is_dicom
from .limits import cut_short, require_within

Shape = tuple[int, int, int]

SUFFIX = re.compile(r"\.(nii|nii\.gz|mgz|mgh|hdr|hdr\.gz|npy|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
IGNORED_FOLDER = re.compile(r"derivatives|sourcedata|(labels?|masks?|segs?|segmentations?)(tr|ts)?", re.IGNORECASE)
MASK_SUFFIX = re.compile(r"[_-](mask|brainmask|seg|dseg|label)$", re.IGNORECASE)
ITK_MASK_SUFFIX = re.compile(r"(^|[._-])(seg|segmentation|label|mask)$", re.IGNORECASE)  # As 3D Slicer saves them.
BIDS_SUBJECT = re.compile(r"(?<![A-Za-z0-9])sub-[A-Za-z0-9]+")
# `decode_scan` appends these facts about the original scan to its voxels, so that they are cached together.
TRAILER = ("x", "y", "z", "lowest", "highest", "not finite")
NOT_FINITE_REMARK = "scan(s) have NaN or infinite voxels, which were set to the scan's lowest value"
TOO_SHORT_REMARK = "DICOM series have too few slices, and were passed over"


class Scan(NamedTuple):
    file: Path
    row: int | None = None  # The volume's index, if the file is a stack of volumes.
    slices: tuple[Path, ...] = ()  # The files of a DICOM series. `file` is then their folder, or the first of them.
    patient: str = ""  # The PatientID of a DICOM series.

    @property
    def files(self) -> tuple[Path, ...]:
        """All files whose contents make the scan, so that the cache notices a change in any of them."""
        return self.slices or (self.file, *_voxel_files(self.file))

    @property
    def needs_itk(self) -> bool:
        return bool(self.slices) or _is_itk(self.file)

    def __str__(self) -> str:
        return str(self.file) if self.row is None else f"{self.file}[{self.row}]"

    @property
    def stem(self) -> str:
        return SUFFIX.sub("", self.file.name)


class Volume(NamedTuple):
    """Voxels (x, y, z, ...), and the matrix that takes a voxel's indices to its place in millimeters."""

    voxels: np.ndarray
    affine: np.ndarray

    def canonical(self) -> "Volume":
        """Swap and flip the axes, so that they run to the right, the front and the top."""
        return self.oriented_like(np.eye(4))

    def oriented_like(self, affine: np.ndarray) -> "Volume":
        from nibabel import orientations

        library: Any = orientations
        change = library.ornt_transform(library.io_orientation(self.affine), library.io_orientation(affine))
        new_affine = self.affine @ library.inv_ornt_aff(change, self.voxels.shape)
        return Volume(library.apply_orientation(self.voxels, change), new_affine)


def _voxel_files(header: Path) -> list[Path]:
    """Return the files in which a header keeps its voxels, or for Analyze also their orientation."""
    name = header.name.lower()
    if name.endswith((".hdr", ".hdr.gz")):
        stem = SUFFIX.sub("", header.name)
        endings = (".img", ".IMG", ".img.gz", ".IMG.GZ", ".mat", ".MAT")
        return [file for ending in endings if (file := header.with_name(stem + ending)).exists()]
    if header.suffix.lower() in itk_volumes.SUFFIXES:
        return itk_volumes.detached_files(header)
    return []


def format_sides(sides: Sequence[float]) -> str:
    return "x".join(f"{side:g}" for side in sides)


def is_volume(file: Path) -> bool:
    return bool(SUFFIX.search(file.name))


def find_scans(root: Path, pattern: str | None, *, itk: bool = True, too_short: list[Path] | None = None) -> list[Scan]:
    """Return the scans in `root`, which is a folder or a single file. With `itk`, SimpleITK's formats count too.

    Without a `pattern`, masks are left out, and a BIDS tree gives its T1w scans, or else all scans in `anat`.
    For each DICOM series that has too few slices to be a volume, a file is appended to `too_short`.
    """
    files = [root]
    if not root.is_file():
        files = list(_files_under(root, is_volume, everywhere=pattern is not None))
    if not itk:
        files = [file for file in files if not _is_itk(file)]
    if pattern is not None:
        files = [file for file in files if file.match(pattern)]
    elif root.is_dir():
        files = [file for file in files if not _is_mask(file)]
        if any(BIDS_SUBJECT.fullmatch(folder.name) for folder in subfolders(root)):
            anatomical = [file for file in files if file.parent.name == "anat"]
            files = anatomical or files
            t1_weighted = [file for file in files if Scan(file).stem.endswith("_T1w")]
            files = t1_weighted or files

    scans = [Scan(file, row) for file in files for row in _stack_rows(file)]
    if itk and root.is_dir():
        scans += find_series(root, pattern, [] if too_short is None else too_short)
    if not scans:
        matching = f" that match {pattern!r}" if pattern else ""
        raise DataError(
            f"Found no volumes{matching} in {root}. "
            "Expected .nii, .nii.gz, .mgz, .hdr, .npy, .nrrd or .mha files, or folders of DICOM slices."
        )
    if any(scan.needs_itk for scan in scans):
        itk_volumes.require_simpleitk()
    return scans


def _is_itk(file: Path) -> bool:
    return file.suffix.lower() in itk_volumes.SUFFIXES or is_dicom(file)


def _is_mask(file: Path) -> bool:
    stem = Scan(file).stem
    return bool(MASK_SUFFIX.search(stem) or (_is_itk(file) and ITK_MASK_SUFFIX.search(stem)))


def find_series(root: Path, pattern: str | None, too_short: list[Path]) -> list[Scan]:
    """A series is named by its folder, unless it shares that with others. `pattern` may match that or its files."""
    files_by_folder = defaultdict(list)
    for file in _files_under(root, is_dicom, everywhere=pattern is not None):
        if pattern is None or file.match(pattern) or file.parent.match(pattern):
            files_by_folder[file.parent].append(file)
    scans = []
    for folder, files in files_by_folder.items():
        all_series = itk_volumes.group_series(files)
        too_short += [series.files[0] for series in all_series if not series.is_volume]
        volumes = [series for series in all_series if series.is_volume]
        for slices, patient, _ in volumes:
            has_own_folder = len(volumes) == 1 and folder != root
            scans.append(Scan(folder if has_own_folder else slices[0], slices=tuple(slices), patient=patient))
    return scans


def read_scan(scan: Scan, *, has_channels: bool = False) -> Volume:
    """Return a scan as its file has it. With `has_channels`, it may have a fourth axis."""
    voxels, affine = _read_file(scan)
    while voxels.ndim > 3 and voxels.shape[-1] == 1:
        voxels = voxels[..., 0]
    if voxels.ndim > 3 + has_channels:
        raise ValueError(f"has the shape {voxels.shape}, as in a time series. Save one volume of it, or their mean")
    if voxels.ndim < 3 or not voxels.size:
        raise ValueError(f"has the shape {voxels.shape}, not three axes")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("its header gives the voxels no size or no directions")
    return Volume(voxels, affine)


def with_finite_values(voxels: np.ndarray) -> tuple[np.ndarray, int]:
    """Give NaN and infinite voxels the lowest of the other values. Also return how many there were."""
    not_finite = ~np.isfinite(voxels)
    if not not_finite.any():
        return voxels, 0
    lowest = 0 if not_finite.all() else voxels[~not_finite].min()
    return np.where(not_finite, lowest, voxels), int(not_finite.sum())


def decode_scan(scan: Scan, *, size: Shape) -> np.ndarray:
    """Return the voxels, resized to `size`, standardized and flattened, followed by the numbers of `TRAILER`."""
    voxels, num_not_finite = with_finite_values(read_scan(scan).canonical().voxels)
    trailer = np.array([*voxels.shape, voxels.min(), voxels.max(), num_not_finite], np.float32)
    return np.append(fit(voxels, size), trailer)


def fit(voxels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize, and standardize to mean 0 and variance 1. A constant volume becomes zeros."""
    if voxels.min() == voxels.max():
        return np.zeros(size, np.float32)
    volume = resize(voxels, size)
    std = volume.std(correction=0).clamp(min=1e-300)
    standardized = (volume - volume.mean()) / std
    return standardized.float().numpy()


def resize(voxels: np.ndarray, size: Sequence[int]) -> torch.Tensor:
    """Interpolate linearly, with antialiasing."""
    volume = torch.from_numpy(np.array(voxels, np.float64, order="C"))
    # torch antialiases only in 2D, so each pass moves the first axis to the end and resizes only that axis.
    for side in size:
        volume = volume.movedim(0, -1)
        if volume.shape[-1] != side:
            volume = F.interpolate(volume[None], (volume.shape[1], side), mode="bilinear", antialias=True)[0]
    return volume


def _files_under(folder: Path, wanted: Callable[[Path], bool], everywhere: bool) -> Iterator[Path]:
    """Yield the `wanted` files at any depth. Folders of masks and derivatives are skipped unless `everywhere`."""
    for path in entries(folder):
        if path.is_dir():
            if everywhere or not IGNORED_FOLDER.fullmatch(path.name):
                yield from _files_under(path, wanted, everywhere)
        elif wanted(path):
            yield path


def _stack_rows(file: Path) -> range | list[None]:
    """Return the `Scan.row` of each volume in a file. It is None if the file holds a single volume."""
    if file.suffix.lower() != ".npy":
        return [None]
    try:
        shape = read_array(Stored(file)).shape
    except (OSError, ValueError, EOFError):
        return [None]  # The error is reported when the file is decoded.
    return range(shape[0]) if len(shape) > 3 else [None]


def _read_file(scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    if scan.needs_itk:
        return itk_volumes.read_volume(scan.slices or [scan.file])
    if scan.file.suffix.lower() == ".npy":
        voxels = read_array(Stored(scan.file))
        if scan.row is not None:
            voxels = voxels[scan.row]
        require_within(voxels.size, "voxels")
        if voxels.ndim == 4 and len(voxels) == 1:  # The first axis is a single channel.
            voxels = voxels[0]
        return np.asarray(voxels, np.float64), np.eye(4)
    import nibabel

    image: Any = nibabel.load(scan.file)
    require_within(math.prod(int(side) for side in image.shape), "voxels")
    _require_all_voxels(image)
    return image.get_fdata(), image.affine


def _require_all_voxels(image: Any) -> None:
    """Look for the last voxel, because nibabel fills a buffer of the promised size before it reads the first."""
    from nibabel.openers import ImageOpener

    stored = image.dataobj
    num_bytes = math.prod(int(side) for side in stored.shape) * stored.dtype.itemsize
    if num_bytes <= 0:
        raise ValueError(f"its header gives the impossible shape {tuple(int(side) for side in stored.shape)}")
    with ImageOpener(stored.file_like) as stream:
        try:
            stream.seek(int(stored.offset) + num_bytes - 1)  # A compressed file is unpacked in small pieces for this.
            last_byte = stream.read(1)
        except EOFError:
            last_byte = b""
    if not last_byte:
        raise cut_short(num_bytes)
