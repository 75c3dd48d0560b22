"""NumPy files, which are never unpickled, and whole datasets of labelled images that are stored as arrays."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError
from ..folders import entries, split_named_in
from .idx import read_idx
from .limits import cut_short, require_within
from .value_range import Range, find_extremes, robust_range, scale

SUFFIXES = {".npy", ".npz"}
IDX = re.compile(r"[-._]idx\d[-._]ubyte(\.gz)?$", re.IGNORECASE)
MEASURED_IMAGES = 2000  # So many images of a stack are enough to find its range.
# These words in an array's name tell what it holds.
IMAGE_WORDS = {"images", "image", "imgs", "x", "data"}
LABEL_WORDS = {"labels", "label", "y", "targets"}


class Stored(NamedTuple):
    """An array in a file, under a `key` if the file has several."""

    file: Path
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.key}" if self.key else str(self.file)


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """Return a .npz file's arrays by name, or a .npy file's only array under an empty name."""
    return {key or "": read_array(Stored(file, key)) for key in _keys(file)}


def read_array(stored: Stored) -> np.ndarray:
    if IDX.search(stored.file.name):
        return read_idx(stored.file)
    if stored.key is None:
        num_arrays = len(_keys(stored.file))
        if num_arrays != 1:
            raise ValueError(f"it holds {num_arrays} arrays, not one")
    _require_all_values(stored)
    try:
        loaded = np.load(stored.file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return loaded[stored.key or loaded.files[0]]
    except ValueError as error:
        if re.search("pickle|Python objects", str(error)):
            raise ValueError("it is no plain array, and pickles are never loaded. Save it with np.save") from None
        raise


def _require_all_values(stored: Stored) -> None:
    """Compare an array's header with the size of its file, or of its member of a .npz file."""
    if stored.file.suffix.lower() != ".npz":
        with stored.file.open("rb") as stream:
            _require_promised_bytes(stream, stored.file.stat().st_size)
        return
    with zipfile.ZipFile(stored.file) as archive:
        for member in archive.infolist():
            if stored.key in (None, member.filename.removesuffix(".npy")):
                with archive.open(member) as member_stream:
                    _require_promised_bytes(member_stream, member.file_size)


def _require_promised_bytes(stream: IO[bytes], file_size: int) -> None:
    try:
        major_version, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except ValueError:
        return  # np.load will say what is wrong with this header.
    num_bytes = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and stream.tell() + num_bytes > file_size:
        raise cut_short(num_bytes)


def find_labelled(root: Path) -> dict[str, tuple[Stored, Stored]]:
    """Return each split's images and labels, found by names such as train-images-idx3-ubyte, x_test or labels.npy.

    The result is empty for a folder without such arrays.
    """
    if root.is_file():
        found = _find_labelled_among([root], root)
        if not found:
            raise DataError(f"{root} has no arrays with names such as images and labels, or x_train and y_train.")
        return found
    # torchvision keeps its downloads in these subfolders.
    for folder in (root, root / "raw", root / "MNIST" / "raw", root / "FashionMNIST" / "raw"):
        if folder.is_dir():
            found = _find_labelled_among(entries(folder), root)
            if found:
                return found
    return {}


def _find_labelled_among(files: list[Path], root: Path) -> dict[str, tuple[Stored, Stored]]:
    found: dict[str, dict[str, Stored]] = {}
    for stored, split, kind in _recognized_arrays(files):
        array_of_kind = found.setdefault(split, {})
        first = array_of_kind.setdefault(kind, stored)
        is_same_file = first.file.name == stored.file.name.removesuffix(".gz")  # It may also be a compressed copy.
        if first != stored and not is_same_file:
            raise DataError(f"Both {first} and {stored} could be the {split} {kind}. Move one away.")
    if not found:
        return {}

    missing = []
    for split in sorted({"train", *found}):
        for kind in ("images", "labels"):
            if kind not in found.get(split, {}):
                missing.append(f"{split}-{kind}")
    if missing:
        raise DataError(f"{root} has arrays of samples, but lacks {' and '.join(missing)}.")
    return {split: (arrays["images"], arrays["labels"]) for split, arrays in found.items()}


def is_stack(file: Path, shape: tuple[int, int, int]) -> bool:
    """Return whether a file holds many images, and not one image for a model with this (channels, height, width)."""
    if file.suffix.lower() != ".npy":
        return bool(IDX.search(file.name))
    try:
        stored_shape = read_array(Stored(file)).shape
    except (OSError, ValueError, EOFError):
        return False  # The error is reported when the file is read as an image.
    if len(stored_shape) != 3:
        return len(stored_shape) > 3
    channels = stored_shape[channel_axis(stored_shape)]
    return channels not in (1, 3, shape[0])


def read_stack(stored: Stored) -> np.ndarray:
    """Return images (count, channels, height, width), with the values that the file has."""
    images = read_array(stored)
    if images.ndim == 2:  # Each row may be a flattened square image.
        side = math.isqrt(images.shape[1])
        if side**2 == images.shape[1]:
            images = images.reshape(-1, side, side)
    if images.ndim not in (3, 4) or not images.size:
        raise ValueError(f"its shape is {images.shape}, not (count, height, width) with or without channels")
    if images.ndim == 3:
        images = images[:, None]
    else:
        axis = 1 + channel_axis(images.shape[1:])
        images = np.moveaxis(images, axis, 1)
    return images


def measure_stack(stored: Stored) -> np.ndarray:
    """Return the robust range of a stack. It is 0 to 0 if the values lie in [0, 1] or [0, 255], and so need none."""
    images = read_stack(stored)
    if _fits_a_byte(images):
        return np.zeros(2)
    if not np.isfinite(images).all():
        raise ValueError("it holds NaN or infinite values")
    measured = images[:: 1 + len(images) // MEASURED_IMAGES]
    return np.array(robust_range([find_extremes(np.moveaxis(image, 0, 2)) for image in measured]))


def decode_stack(stored: Stored, value_range: Range | None = None) -> np.ndarray:
    """Return images on the scale from 0 to 255. Without a `value_range`, [0, 1] and [0, 255] keep their brightness."""
    images = read_stack(stored)
    if images.dtype == np.uint8:
        return images
    if value_range or not _fits_a_byte(images):
        return np.stack([scale(image, value_range) for image in images])
    factor = 255 if images.max() <= 1 else 1
    return np.round(images * factor).astype(np.uint8)


def _fits_a_byte(images: np.ndarray) -> bool:
    return images.dtype == np.uint8 or (images.min() >= 0 and images.max() <= 255)  # This is false for a NaN.


def decode_labels(stored: Stored) -> np.ndarray:
    """Return each sample's label as a string. The array may also be a single column, or have one-hot rows."""
    labels = read_array(stored)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and _is_one_hot(labels):
        labels = labels.argmax(1)
    has_fractions = labels.dtype.kind == "f" and (labels != np.round(labels)).any()
    if labels.ndim != 1 or len(labels) == 0 or has_fractions:
        raise ValueError(f"expected a whole number or a name for each sample, not {labels.dtype} {labels.shape}")
    is_text = labels.dtype.kind in "SU"
    if not is_text:
        labels = labels.astype(np.int64)
    return labels.astype(str)


def channel_axis(shape: tuple[int, ...]) -> int:
    """Return the channel axis of one image: the last axis, unless only the first has 1 or 3 entries."""
    if shape[0] in (1, 3) and shape[2] not in (1, 3):
        return 0
    return 2


def _is_one_hot(rows: np.ndarray) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _keys(file: Path) -> list[str | None]:
    """Return the names of the arrays in a .npz file. Any other file has one array, whose key is None."""
    if file.suffix.lower() != ".npz":
        return [None]
    with zipfile.ZipFile(file) as archive:
        require_within(sum(member.file_size for member in archive.infolist()), "bytes of arrays")
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _recognized_arrays(files: list[Path]) -> Iterator[tuple[Stored, str, str]]:
    """Yield each array whose name tells what it holds, with its split and its kind, "images" or "labels"."""
    for file in files:
        has_array_suffix = IDX.search(file.name) or file.suffix.lower() in SUFFIXES
        try:
            keys = _keys(file) if file.is_file() and has_array_suffix else []
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise DataError(f"Cannot read {file}: {error}.") from error
        for key in keys:
            key_words = _words(key or "")
            file_words = _words(file.name)
            split = split_named_in(key_words + file_words, default="train")
            key_is_meaningful = key and not key.startswith("arr_")  # np.savez calls unnamed arrays arr_0, arr_1, ...
            words = key_words if key_is_meaningful else file_words
            if LABEL_WORDS.intersection(words):
                yield Stored(file, key), split, "labels"
            elif IMAGE_WORDS.intersection(words):
                yield Stored(file, key), split, "images"


def _words(name: str) -> list[str]:
    name = name.lower().replace("t10k", "test")  # MNIST calls its test split t10k.
    return re.split(r"[-_. ]", name)
