"""Turning `--data` into a folder: the user's own, an unpacked archive, or a named dataset that is downloaded once."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from ..errors import DataError
from ..folders import unwrap
from ..formats.idx import write_idx
from . import archives
from .cache import cache_root, ensure_entry

Download = Callable[[Path], object]


def locate(data: str | Path, downloads: Mapping[str, Download], lone: Collection[str] = ()) -> Path:
    """Return the folder that `data` stands for. A single file is returned as it is if its suffix is in `lone`."""
    path = Path(data).expanduser()
    if path.is_dir():
        return unwrap(path)
    if path.is_file() and archives.SUFFIX.search(path.name):
        return unwrap(archives.unpack_once(path))
    if path.is_file() and path.suffix.lower() in lone:
        return path
    if path.exists():
        raise DataError(f"{path} is a file. Pass the folder that holds the data, or a .zip or .tar.gz of it.")
    if str(data) in downloads:
        return unwrap(_download_once(str(data), downloads[str(data)]))
    names = f" or one of the names {', '.join(downloads)}" if downloads else ""
    raise DataError(f"There is no folder {path}. For this model, --data takes a folder{names}.")


def _download_once(name: str, download: Download) -> Path:
    entry = cache_root() / "downloads" / name

    def fill(folder: Path) -> None:
        _copy_archives(entry, folder)
        print(f"Downloading {name} to {entry}", file=sys.stderr)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                download(folder)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"Cannot download {name}: {str(error).strip()}\n"
                "Check the connection, or pass a folder that holds the data."
            ) from error

    ensure_entry(entry, fill)
    return entry


def _copy_archives(old_entry: Path, folder: Path) -> None:
    """Keep a damaged entry's archives. torchvision and tonic fetch one again only if its checksum is wrong."""
    for file in old_entry.rglob("*"):
        if file.suffix in (".gz", ".zip"):
            copy = folder / file.relative_to(old_entry)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _download_idx(name: str, folder: Path) -> None:
    from torchvision import datasets

    dataset_class = getattr(datasets, name)
    dataset_class(folder, download=True)


def _download_cifar10(folder: Path) -> None:
    from torchvision import datasets

    for split in ("train", "test"):
        source = datasets.CIFAR10(folder / ".source", train=(split == "train"), download=True)
        write_idx(folder / f"{split}-images-idx4-ubyte", source.data)
        write_idx(folder / f"{split}-labels-idx1-ubyte", source.targets)


def _download_nmnist(folder: Path) -> None:
    try:
        import tonic
    except ImportError as error:
        raise DataError(
            "Downloading nmnist needs tonic. Install anyrank's `events` extra: pip install '.[events]'"
        ) from error
    for train in (True, False):
        tonic.datasets.NMNIST(str(folder), train=train)


IMAGE_SETS: dict[str, Download] = {
    "mnist": partial(_download_idx, "MNIST"),
    "fashion-mnist": partial(_download_idx, "FashionMNIST"),
    "cifar10": _download_cifar10,
}
EVENT_SETS: dict[str, Download] = {"nmnist": _download_nmnist}
