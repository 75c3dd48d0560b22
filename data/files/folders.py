"""Finding parts, classes and files in a folder."""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError

PART_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
PART_OF = {name: part for part, names in PART_NAMES.items() for name in names}
LITTER = {"__macosx", "thumbs.db", "desktop.ini"}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in a fixed order, without hidden files and what file managers leave behind."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return [path for path in paths if not path.name.startswith(".") and path.name.lower() not in LITTER]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def files_under(folder: Path, wanted: Callable[[Path], object]) -> Iterator[Path]:
    for path in entries(folder):
        if path.is_dir():
            yield from files_under(path, wanted)
        elif wanted(path):
            yield path


def unwrap(folder: Path) -> Path:
    """Step into folders that hold nothing but one other folder, as unpacked archives often do."""
    while len(inside := entries(folder)) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def part_folders(root: Path) -> dict[str, Path]:
    """The folder of each part. A root without any is itself the training part."""
    found: dict[str, Path] = {}
    for folder in subfolders(root):
        if (part := PART_OF.get(folder.name.lower())) and found.setdefault(part, folder) != folder:
            raise DataError(f"Both {found[part]} and {folder} could be the {part} part. Rename one.")
    if found and "train" not in found:
        raise DataError(
            f"{root} has a {' and a '.join(found)} folder but no train folder. "
            "Add one or, only to score a part, name that part's folder."
        )
    return found or {"train": root}


def class_folders(
    root: Path, wanted: Callable[[Path], bool], suffixes: Collection[str], known: Sequence[str] | None
) -> dict[str, dict[Path, str]]:
    """Each part's files in `[PART/]CLASS/FILE`, with their classes. `root` may be the folder of a `known` class."""
    if nfc(root.name) in (known or ()) and not subfolders(root) and (files := list(files_under(root, wanted))):
        return {"train": dict.fromkeys(files, nfc(root.name))}
    found = {}
    for part, folder in part_folders(root).items():
        found[part] = {file: nfc(each.name) for each in subfolders(folder) for file in files_under(each, wanted)}
        if not found[part]:
            raise DataError(
                f"Found no samples in {folder}. Expected a folder for each class, "
                f"holding files that end in {', '.join(sorted(suffixes))}."
            )
    return found


def number_classes(
    parts: Mapping[str, Collection[str]], known: Sequence[str] | None, source: object
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each part's labels, given its samples' class names, by one list of classes: the `known` one, or all of theirs."""
    names = {name for part in parts.values() for name in part}
    if known and (strangers := names - set(known)):
        raise DataError(f"{source} has the class {min(strangers)!r}, but the model knows only {', '.join(known)}.")
    if not known and len(names) < 2:
        raise DataError(f"{source} has one class, {names.pop()!r}. Expected two or more.")
    classes = list(known or sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name)))
    label = {name: index for index, name in enumerate(classes)}
    return {part: np.array([label[name] for name in own], np.int64) for part, own in parts.items()}, classes


def nfc(name: str) -> str:
    """macOS spells an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)
