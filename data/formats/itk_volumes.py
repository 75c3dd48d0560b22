"""Volumes that nibabel does not read, through SimpleITK: NRRD, MetaImage, and DICOM with a file for each slice."""

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from .dicom import is_dicom, open_dicom
from .limits import require_within

SUFFIXES = {".nrrd", ".nhdr", ".mha", ".mhd"}
MIN_SLICES = 4  # A shorter series is a localizer or a screenshot.
SPACING_TOLERANCE = 0.1  # The gaps between slices may differ from their median by this share.
SAME_PLACE = 1e-4  # In millimeters.
HEADER_BYTES = 2**20
DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*)", re.IGNORECASE | re.MULTILINE)
TIME_SERIES = "as in a time series. Keep one volume of it"


def require_simpleitk() -> None:
    if not find_spec("SimpleITK"):
        raise DataError(
            "NRRD, MHA and DICOM volumes need SimpleITK. Install anyrank's `volumes` extra: pip install '.[volumes]'. "
            "barlow can also leave them out, with --no-itk."
        )


def detached_files(header: Path) -> list[Path]:
    """Return the files that an NRRD or MetaImage header names for its voxels: one, a list, or a numbered series."""
    with header.open("rb") as stream:
        start = stream.read(HEADER_BYTES)
    match = DATA_FILE_FIELD.search(start)
    value = os.fsdecode(match[1].strip()) if match else "LOCAL"
    if not match or value.upper() == "LOCAL":
        return []
    if value.split()[:1] == ["LIST"]:
        names = [os.fsdecode(line.strip()) for line in start[match.end() :].splitlines()]
        return [header.parent / name for name in names if name]
    numbered = re.match(r"(.*)%\d*[di](\S*)\s+-?\d", value)
    if numbered:
        prefix = header.parent / f"{numbered[1]}*"
        return sorted(prefix.parent.glob(f"{glob.escape(prefix.name[:-1])}*{glob.escape(numbered[2])}"))
    return [header.parent / value]


class Series(NamedTuple):
    files: list[Path]
    patient: str
    is_volume: bool


def group_series(files: Sequence[Path]) -> list[Series]:
    """Group one folder's DICOM files by their series. A file that cannot be read joins the longest series."""
    slices = defaultdict(list)
    stacks = defaultdict(list)
    all_series = []
    unreadable = []
    for file in files:
        try:
            header = open_dicom(file, specific_tags=["SeriesInstanceUID", "PatientID", "Rows", "NumberOfFrames"])
        except Exception:  # pydicom raises all kinds of errors on a damaged file. Reading the series will name it.
            unreadable.append(file)
            continue
        patient = str(header.get("PatientID") or "")
        if int(header.get("NumberOfFrames") or 1) > 1:
            stacks[patient, header.get("SeriesInstanceUID") or file].append(file)
        elif "Rows" in header:
            slices[patient, header.get("SeriesInstanceUID")].append(file)

    for (patient, _), group in stacks.items():
        all_series += [Series(volume, patient, is_volume=True) for volume in _join_repeats(group)]
    for (patient, _), group in slices.items():
        all_series.append(Series(group, patient, is_volume=len(group) >= MIN_SLICES))
    if unreadable and not all_series:
        return [Series(unreadable, patient="", is_volume=len(unreadable) >= MIN_SLICES)]
    if unreadable:
        max(all_series, key=lambda series: len(series.files)).files.extend(unreadable)
    return all_series


def _join_repeats(stacks: list[Path]) -> list[list[Path]]:
    """Some scanners write a file of frames for each moment of a time series. Such files are one scan."""
    if len(stacks) == 1:
        return [stacks]
    files_by_place = defaultdict(list)
    for file in stacks:
        try:
            heights = _heights(file)
        except ValueError:  # Reading the file will name the cause.
            heights = []
        files_by_place[tuple(np.round(heights)) or file].append(file)
    return list(files_by_place.values())


def read_volume(files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels (x, y, z, ...) of one file or of one DICOM series, and their affine as NIfTI defines it."""
    import SimpleITK

    sitk: Any = SimpleITK
    try:
        if len(files) > 1:
            files = _in_slice_order(files)
        elif is_dicom(files[0]):
            _require_one_volume(files[0])
        header = sitk.ImageFileReader()
        header.SetFileName(str(files[0]))
        header.ReadImageInformation()
        require_within(math.prod(header.GetSize()) * header.GetNumberOfComponents() * len(files), "voxels")
        if len(files) > 1:  # Each slice has its own scale, so the first one's type need not hold the others' values.
            image = sitk.ReadImage([str(file) for file in files], sitk.sitkFloat64)
        else:
            image = header.Execute()
    except RuntimeError as error:  # The message starts with a place in ITK's source, and ends with the cause.
        cause = re.sub(r".*(ERROR|error):\s*(\w+\(0x\w+\):)?", "", " ".join(str(error).split()))
        raise ValueError(cause.strip()) from None
    voxels = sitk.GetArrayFromImage(image).T.astype(np.float64)  # SimpleITK's arrays are (z, y, x).
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, 0, -1)
    return voxels, _affine_of(image)


def _affine_of(image: Any) -> np.ndarray:
    dims = image.GetDimension()
    axes = min(dims, 3)
    steps = np.reshape(image.GetDirection(), (dims, dims)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:axes, :axes] = steps[:axes, :axes]
    affine[:axes, 3] = image.GetOrigin()[:axes]
    affine[:2] *= -1  # ITK's coordinates grow to the left and the back, and NIfTI's to the right and the front.
    return affine


def _in_slice_order(files: Sequence[Path]) -> list[Path]:
    """Sort the slices by their position, which their names need not tell, and refuse a series that has gaps."""
    slices = []
    for file in files:
        heights = _heights(file)
        if not heights:
            raise ValueError(f"cannot tell the position of the slice {file.name}")
        if len(heights) > 1:
            raise ValueError(f"it has {len(files)} files whose slices lie in the same places, {TIME_SERIES}")
        slices.append((heights[0], file))
    slices.sort()
    _require_even_gaps([height for height, _ in slices], [file.name for _, file in slices])
    return [file for _, file in slices]


def _require_one_volume(file: Path) -> None:
    """Refuse a file whose frames are not the slices of one volume, in their order."""
    header = open_dicom(file, stop_before_pixels=True)
    if "FrameTime" in header or "FrameTimeVector" in header:
        raise ValueError("its frames are those of a film, not the slices of a volume")
    heights = _heights(file)
    if len(heights) > 1:
        order = np.argsort(heights, kind="stable")
        _require_even_gaps(sorted(heights), [f"frame {index + 1}" for index in order])
        if (np.abs(np.diff(order)) != 1).any():
            raise ValueError("its frames are not in the order of their positions. Convert it to NIfTI")


def _require_even_gaps(heights: Sequence[float], names: Sequence[str]) -> None:
    gaps = np.diff(heights)
    if gaps.min() < SAME_PLACE:
        raise ValueError(f"another slice lies where {names[int(gaps.argmin()) + 1]} does, {TIME_SERIES}")
    usual_gap = np.median(gaps)
    for gap, name in zip(gaps, names[1:], strict=True):
        if abs(gap - usual_gap) > SPACING_TOLERANCE * usual_gap:
            raise ValueError(f"its slices are {usual_gap:.3g} mm apart, but {gap:.3g} mm before {name}")


def _heights(file: Path) -> list[float]:
    """Return the position of each of a file's frames across its plane, or an empty list if the file does not tell."""
    try:
        header = open_dicom(file, stop_before_pixels=True)
        shared = header.get("SharedFunctionalGroupsSequence") or []
        heights = []
        for frame in header.get("PerFrameFunctionalGroupsSequence") or [header]:
            orientation = _find_tag("PlaneOrientationSequence", "ImageOrientationPatient", [frame, *shared, header])
            position = _find_tag("PlanePositionSequence", "ImagePositionPatient", [frame, *shared, header])
            if orientation is None or position is None:
                return []
            row_direction, column_direction = np.reshape(orientation, (2, 3))
            heights.append(float(np.cross(row_direction, column_direction) @ np.array(position)))
    except Exception as error:  # pydicom raises all kinds of errors on a damaged file.
        raise ValueError(f"cannot tell the position of the slice {file.name}: {error}") from None
    return heights


def _find_tag(sequence: str, name: str, places: list[Any]) -> Any:
    """An enhanced DICOM file keeps a tag in a `sequence`, for each frame or for all. A classic one has it itself."""
    for place in places:
        holder, *_ = place.get(sequence) or [place]
        if name in holder:
            return holder.get(name)
    return None
