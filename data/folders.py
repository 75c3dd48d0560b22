"""Finding splits, classes and files in a folder."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from .errors import DataError

SPLIT_OF_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}  # File managers leave these behind.


class NoSamples(DataError):
    """A folder holds no files of the kind that is wanted."""


def entries(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in sorted order, without hidden ones and `IGNORED_NAMES`."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return [path for path in paths if not path.name.startswith(".") and path.name.lower() not in IGNORED_NAMES]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def file_named(folder: Path, name: str) -> Path | None:
    """Return the folder's file of this name. Upper and lower case do not matter, as on Windows and macOS."""
    candidates = [folder / name]
    with suppress(OSError):
        candidates += sorted(path for path in folder.iterdir() if path.name.lower() == name.lower())
    return next((path for path in candidates if path.is_file()), None)


def files_under(folder: Path, wanted: Callable[[Path], object]) -> Iterator[Path]:
    """Yield the `wanted` files at any depth below `folder`."""
    for path in entries(folder):
        if path.is_dir():
            yield from files_under(path, wanted)
        elif wanted(path):
            yield path


def unwrap(folder: Path) -> Path:
    """Step into folders that hold nothing but one other folder, as unpacked archives often do."""
    inside = entries(folder)
    while len(inside) == 1 and inside[0].is_dir():
        folder = inside[0]
        inside = entries(folder)
    return folder


def split_named_in(names: Iterable[str], default: str) -> str:
    """Return the first split that one of `names` stands for, or else `default`."""
    for name in names:
        if name.lower() in SPLIT_OF_NAME:
            return SPLIT_OF_NAME[name.lower()]
    return default


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. If `root` has no such folders, it is itself the training split."""
    folders: dict[str, Path] = {}
    for folder in subfolders(root):
        split = SPLIT_OF_NAME.get(folder.name.lower())
        if split is None:
            continue
        if split in folders:
            raise DataError(f"Both {folders[split]} and {folder} could be the {split} part of the data. Rename one.")
        folders[split] = folder
    if folders and "train" not in folders:
        raise DataError(
            f"{root} has a {' and a '.join(folders)} folder but no train folder. "
            "Add one or, only to score a split, name that split's folder."
        )
    return folders or {"train": root}


def number_classes(
    class_names: Mapping[str, Collection[str]], known_classes: Sequence[str] | None, source: object
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Turn each split's class names, one per sample, into labels. Return those and the list of classes.

    All splits share that list: the `known_classes`, or else every name that occurs. Errors name the `source`.
    """
    all_names = set(unify_spellings({name for names in class_names.values() for name in names}))
    if known_classes:
        classes = list(known_classes)
        unknown = set(map(normalize_name, all_names)) - set(map(normalize_name, classes))
        if unknown:
            raise DataError(f"{source} has the class {min(unknown)!r}, but the model knows only {', '.join(classes)}.")
    else:
        if len(all_names) < 2:
            raise DataError(f"{source} has one class, {all_names.pop()!r}. Expected two or more.")
        untrained = set(map(normalize_name, all_names)) - set(map(normalize_name, set(class_names["train"])))
        if untrained:
            raise DataError(f"{source} has no training samples of the class {min(untrained)!r}, but holds some out.")
        classes = sorted(all_names, key=_class_order)

    label_of = {normalize_name(name): label for label, name in enumerate(classes)}
    labels = {}
    for split, names in class_names.items():
        labels[split] = np.array([label_of[normalize_name(name)] for name in names], np.int64)
    return labels, classes


def _class_order(name: str) -> tuple[int, str]:
    """Return a key that sorts words alphabetically, and after them numbers by their value."""
    number = int(name) if name.isdecimal() else -1
    return number, name


def normalize_name(name: str) -> str:
    """Return a file name in one Unicode form, because macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", name)


def unify_spellings(names: Iterable[str]) -> list[str]:
    """Return `names`, with each name that occurs in several Unicode forms in just one of them.

    The other names stay as they are, because their sorted order decides the labels and the validation split.
    """
    names = list(names)
    num_forms = Counter(normalize_name(name) for name in set(names))
    return [normalize_name(name) if num_forms[normalize_name(name)] > 1 else name for name in names]
