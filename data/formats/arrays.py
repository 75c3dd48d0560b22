"""NumPy's files, which are never unpickled, and whole sets of labelled images that are kept as arrays."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..files.folders import PART_OF, entries
from .idx import read_idx
from .limits import require_within

SUFFIXES = {".npy", ".npz"}
IDX = re.compile(r"[-._]idx\d[-._]ubyte(\.gz)?$", re.IGNORECASE)
KINDS = {"images": {"images", "image", "imgs", "x", "data"}, "labels": {"labels", "label", "y", "targets"}}


class Stored(NamedTuple):
    """An array in a file, under a `key` if the file has several."""

    file: Path
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.key}" if self.key else str(self.file)


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """A .npz file's arrays by name, or a .npy file's under ""."""
    return {key or "": read_array(Stored(file, key)) for key in _keys(file)}


def read_array(stored: Stored) -> np.ndarray:
    if IDX.search(stored.file.name):
        return read_idx(stored.file)
    if stored.key is None and len(keys := _keys(stored.file)) != 1:
        raise ValueError(f"it holds {len(keys)} arrays, not one")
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


def find_labelled(root: Path) -> dict[str, tuple[Stored, Stored]]:
    """Each part's images and labels, by names such as train-images-idx3-ubyte, x_test or labels.npy."""
    places = [root, root / "raw", root / "MNIST" / "raw", root / "FashionMNIST" / "raw"]  # as torchvision keeps them
    for files in [[root]] if root.is_file() else (entries(place) for place in places if place.is_dir()):
        found: dict[str, dict[str, Stored]] = {}
        for stored, part, kind in _named(files):
            other = found.setdefault(part, {}).setdefault(kind, stored)
            if other != stored and other.file.name != stored.file.name.removesuffix(".gz"):
                raise DataError(f"Both {other} and {stored} could be the {part} {kind}. Move one away.")
        if found:
            if missing := [
                f"{p}-{kind}" for p in sorted({"train", *found}) for kind in KINDS if kind not in found.get(p, {})
            ]:
                raise DataError(f"{root} has arrays of samples, but lacks {' and '.join(missing)}.")
            return {part: (both["images"], both["labels"]) for part, both in found.items()}
    if root.is_file():
        raise DataError(f"{root} has no arrays with names such as images and labels, or x_train and y_train.")
    return {}


def is_stack(file: Path, shape: tuple[int, int, int]) -> bool:
    """Whether a file holds many images, and not one that may have this (channels, height, width)."""
    if file.suffix.lower() != ".npy":
        return bool(IDX.search(file.name))
    try:
        held = read_array(Stored(file)).shape
    except (OSError, ValueError, EOFError):  # as reading it for an image will say
        return False
    is_one_image = len(held) == 3 and held[channel_axis(held)] in (1, 3, shape[0])
    return len(held) > 2 and not is_one_image


def decode_stack(stored: Stored) -> np.ndarray:
    """As 8-bit (count, channels, height, width). Values in [0, 1] or whole ones in [0, 255] keep their brightness."""
    images = read_array(stored)
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim not in (3, 4) or not images.size:
        raise ValueError(f"its shape is {images.shape}, not (count, height, width) with or without channels")
    images = images[:, None] if images.ndim == 3 else np.moveaxis(images, 1 + channel_axis(images.shape[1:]), 1)
    if images.dtype == np.uint8 or images.min() < 0 or not images.max() <= 255:
        return images if images.dtype == np.uint8 else np.stack([to_bytes(image) for image in images])
    return np.round(images * (255 if images.max() <= 1 else 1)).astype(np.uint8)


def decode_labels(stored: Stored) -> np.ndarray:
    """As text. A column, or one-hot rows, will do."""
    labels = read_array(stored)
    if labels.ndim == 2 and (labels.shape[1] == 1 or (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())):
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    if labels.ndim != 1 or not len(labels) or (labels.dtype.kind == "f" and (labels != np.round(labels)).any()):
        raise ValueError(f"expected a whole number or a name for each sample, not {labels.dtype} {labels.shape}")
    return (labels if labels.dtype.kind in "SU" else labels.astype(np.int64)).astype(str)


def channel_axis(shape: tuple[int, ...]) -> int:
    """Of one image: the last, unless only the first looks like grey or colour."""
    return 0 if shape[0] in (1, 3) and shape[2] not in (1, 3) else 2


def to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Deeper than 8 bits, an image is scaled from its lowest value to its highest."""
    if pixels.dtype == np.uint8:
        return pixels
    if not np.isfinite(pixels := pixels.astype(np.float64)).all():
        raise ValueError("it holds NaN or infinite values")
    return np.round((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).astype(np.uint8)


def _keys(file: Path) -> list[str | None]:
    if file.suffix.lower() != ".npz":
        return [None]
    with zipfile.ZipFile(file) as packed:
        require_within(sum(member.file_size for member in packed.infolist()), "bytes of arrays")
        return [name.removesuffix(".npy") for name in packed.namelist()]


def _named(files: list[Path]) -> Iterator[tuple[Stored, str, str]]:
    """Arrays whose names tell their kind, with their part and that kind."""
    for file in files:
        try:
            keys = _keys(file) if file.is_file() and (IDX.search(file.name) or file.suffix.lower() in SUFFIXES) else []
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise DataError(f"Cannot read {file}: {error}.") from error
        for key in keys:
            own, of_file = (
                re.split(r"[-_. ]", name.lower().replace("t10k", "test")) for name in (key or "", file.name)
            )
            part = next((PART_OF[word] for word in (*own, *of_file) if word in PART_OF), "train")
            words = own if key and not key.startswith("arr_") else of_file
            if kind := next((kind for kind in ("labels", "images") if KINDS[kind].intersection(words)), None):
                yield Stored(file, key), part, kind
