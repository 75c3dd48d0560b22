"""The files in which a segmentation dataset names its classes, and says which mask value is to be ignored."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from ..errors import DataError, reason_for
from ..folders import file_named
from .masks import pack_color
from .tables import Table, read_text


@dataclass(frozen=True)
class ClassTable:
    names: Mapping[int, str] = field(default_factory=dict)  # By mask value. Without names, the masks' values decide.
    ignored: frozenset[int] = frozenset()
    numbers_are_arbitrary: bool = False  # Polygons have only labels, which another dataset may number differently.
    is_guess: bool = False  # A guess from the folders' names holds only if the masks have exactly its values.


# VOC draws a border around each object. It has the index 255, and is cream in copies that are stored as RGB.
VOC_TABLE = ClassTable(ignored=frozenset([255, pack_color(224, 224, 192)]))

# SegNet's copy of CamVid ships no table. Its 0 is the sky, and no background.
SEGNET_CLASSES = (
    "Sky",
    "Building",
    "Pole",
    "Road",
    "Pavement",
    "Tree",
    "SignSymbol",
    "Fence",
    "Car",
    "Pedestrian",
    "Bicyclist",
)
SEGNET_TABLE = ClassTable(dict(enumerate(SEGNET_CLASSES)), ignored=frozenset([11]), is_guess=True)


def find_class_table(folders: Sequence[Path]) -> ClassTable:
    """Read ADE20K's list of objects or CamVid's list of colors, if one of the `folders` holds one."""
    readers = {
        "objectInfo150.txt": (_read_ade20k, "a header, and rows of Idx, Ratio, Train, Val and Name between tabs"),
        "label_colors.txt": (_read_colors, "lines such as 128 64 128 Road"),
        "class_dict.csv": (_read_color_csv, "the columns name, r, g and b"),
    }
    for folder, name in product(folders, readers):
        file = file_named(folder, name)
        read, form = readers[name]
        if file:
            try:
                return read(file)
            except (OSError, ValueError, OverflowError) as error:
                raise DataError(f"Cannot read the classes in {file}, which needs {form}: {reason_for(error)}") from None
    return ClassTable()


def read_nnunet_table(folder: Path) -> ClassTable:
    """nnU-Net 2 maps names to values in its dataset.json, and nnU-Net 1 maps values to names."""
    file = file_named(folder, "dataset.json")
    if not file:
        return ClassTable()
    try:
        labels = dict(json.loads(file.read_bytes())["labels"])
        if all(key.isdecimal() for key in labels):
            labels = {name: value for value, name in labels.items()}
        ignored = frozenset([int(labels.pop("ignore"))] if "ignore" in labels else [])
        if any(isinstance(value, list) for value in labels.values()):  # These are regions, which overlap.
            return ClassTable(ignored=ignored)
        return ClassTable({int(value): name for name, value in labels.items()}, ignored)
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f'Cannot read the "labels" in {file}: {reason_for(error)}') from None


def read_lines(file: Path) -> list[str]:
    """Return the lines that are not blank, without the spaces around them."""
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]


def _read_ade20k(file: Path) -> ClassTable:
    """Each row has an index, three statistics and a list of synonyms. The value 0 marks pixels without a label."""
    _header, *rows = read_lines(file)
    synonyms = {}
    for row in rows:
        index, _ratio, _train, _val, names, *_ = row.split("\t")
        synonyms[int(index)] = names
    first_names = {index: names.split(",")[0] for index, names in synonyms.items()}
    uses = Counter(first_names.values())
    unique_names = {index: name if uses[name] == 1 else f"{name} {index}" for index, name in first_names.items()}
    return ClassTable(unique_names, ignored=frozenset([0]))


def _read_colors(file: Path) -> ClassTable:
    if not _mentions_void(file):
        return ClassTable()
    names = {}
    for line in read_lines(file):
        if not line.startswith("#"):
            *color, name = line.split(maxsplit=3)
            names[_parse_color(color)] = name
    return _without_void(names)


def _read_color_csv(file: Path) -> ClassTable:
    if not _mentions_void(file):
        return ClassTable()
    table = Table(file)
    rows = zip(*map(table.column, ("name", "r", "g", "b")), strict=True)
    return _without_void({_parse_color(color): name or "unnamed" for name, *color in rows})


def _mentions_void(file: Path) -> bool:
    """CamVid calls pixels without a label Void. A table that has no such color tells nothing that the masks do not."""
    return re.search(r"\bvoid\b", read_text(file), re.IGNORECASE) is not None


def _parse_color(levels: Sequence[str | None]) -> int:
    red, green, blue = (int(float(level or "")) for level in levels)
    return pack_color(red, green, blue)


def _without_void(names: dict[int, str]) -> ClassTable:
    void = frozenset(value for value, name in names.items() if name.lower() == "void")
    return ClassTable({value: name for value, name in names.items() if value not in void}, ignored=void)
