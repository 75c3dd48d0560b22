"""DICOM images, as a viewer would show them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from .limits import require_within

SUFFIXES = {".dcm", ".dicom", ".ima"}
# Without a preamble, a file starts with one of the first tags of group 2 or 8, in either byte order.
BARE_START = re.compile(
    rb"[\x02\x08]\x00[\x00-\x60]\x00([A-Z]{2}|..\x00\x00)|\x00\x08\x00[\x00-\x60][A-Z]{2}", re.DOTALL
)
FAR_OUTSIDE = 1e12  # No window reaches this value.


def is_dicom(file: Path) -> bool:
    """Recognize DICOM by the suffix or, since scanners often name files by a number, by the file's first bytes."""
    if file.suffix[1:].isalpha() or file.name.upper() == "DICOMDIR":
        return file.suffix.lower() in SUFFIXES
    try:
        with file.open("rb") as stream:
            start = stream.read(132)
    except OSError:
        return False
    return _starts_like_dicom(start)


def _starts_like_dicom(start: bytes) -> bool:
    return start[128:] == b"DICM" or bool(BARE_START.match(start))


def open_dicom(file: Path, **kwargs: Any) -> Any:
    """Like `pydicom.dcmread`. Older scanners and some archives leave out the preamble and the file's own header."""
    import pydicom
    from pydicom import uid

    with file.open("rb") as stream:
        if not _starts_like_dicom(stream.read(132)):
            raise ValueError("it is not a DICOM file")
    scan = pydicom.dcmread(file, force=True, **kwargs)
    if "TransferSyntaxUID" not in scan.file_meta:
        is_implicit, is_little_endian = scan.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return scan


def read_identity(file: Path) -> np.ndarray:
    """Return the ids of a file's study and of its patient, as the bytes of two lines."""
    scan = open_dicom(file, specific_tags=["PatientID", "StudyInstanceUID"], stop_before_pixels=True)
    text = f"{scan.get('StudyInstanceUID') or ''}\n{scan.get('PatientID') or ''}"
    return np.frombuffer(text.encode(), np.uint8)


def has_window(scan: Any) -> bool:
    """Return whether a file says which of its values a viewer should show from black to white."""
    if not str(scan.get("PhotometricInterpretation", "MONOCHROME2")).startswith("MONOCHROME"):
        return False
    return bool(scan.get("VOILUTSequence")) or None not in (scan.get("WindowCenter"), scan.get("WindowWidth"))


def read_dicom(file: Path) -> np.ndarray:
    """Return pixels (height, width) or (height, width, 3), after the modality's transform.

    An image with a window is returned as that shows it, in 8 bits.
    """
    from pydicom import pixels as transforms

    scan = open_dicom(file, defer_size="1 MB")
    if "Rows" not in scan or "PixelData" not in scan:
        raise ValueError("it holds no image")
    frames = int(scan.get("NumberOfFrames") or 1)
    if frames > 1:
        raise ValueError(f"it holds {frames} frames. Save the one that you want")
    require_within(scan.Rows * scan.Columns, "pixels")
    # DICOM's forerunner, ACR-NEMA, had only gray images, and so neither of these tags.
    scan.setdefault("PhotometricInterpretation", "MONOCHROME2")
    scan.setdefault("SamplesPerPixel", 1)
    try:
        pixels = scan.pixel_array
    except (RuntimeError, NotImplementedError) as error:
        codec = scan.file_meta.TransferSyntaxUID.name
        reason_on_one_line = " ".join(str(error).split())
        raise ValueError(f"cannot decode {codec}. {reason_on_one_line}") from None

    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colors = transforms.apply_color_lut(pixels, scan)
        return (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)  # A palette has 8 or 16 bits.
    if pixels.ndim != 2:
        return pixels

    lowest = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
    ends = np.array([lowest, lowest + 2**scan.BitsStored - 1], pixels.dtype)  # The values that the file could hold.
    pixels = transforms.apply_modality_lut(pixels, scan)
    ends = transforms.apply_modality_lut(ends, scan)
    if has_window(scan):
        pixels = _through_window(pixels, scan)
        ends = np.array([0, 255], np.uint8)
    # Either tag means that low values are bright. They often come together, and then invert only once.
    if scan.PhotometricInterpretation == "MONOCHROME1" or scan.get("PresentationLUTShape") == "INVERSE":
        if pixels.dtype == np.uint8:
            return ends.max() - pixels
        return ends.sum(dtype=np.float64) - pixels
    return pixels


def _through_window(pixels: np.ndarray, scan: Any) -> np.ndarray:
    """pydicom's output has a range that depends on the file's bit depth, which its result for two extremes shows."""
    from pydicom.pixels import apply_voi_lut

    if scan.get("VOILUTSequence"):
        *_, bits = scan.VOILUTSequence[0].LUTDescriptor
        shares = apply_voi_lut(pixels.round().astype(np.int64), scan) / (2**bits - 1)
    else:
        with np.errstate(over="ignore"):
            black, white = apply_voi_lut(np.array([-FAR_OUTSIDE, FAR_OUTSIDE]), scan)
            shares = (apply_voi_lut(pixels, scan) - black) / (white - black)
    return (255 * shares.clip(0, 1)).round().astype(np.uint8)
