"""Labels that a table gives to files, as Kaggle, Roboflow and Tiny ImageNet's val_annotations.txt do."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, remark_on
from ..folders import SPLIT_OF_NAME, entries, normalize_name, subfolders
from ..formats.tables import SUFFIXES, Table
from .bad_files import BadFiles
from .file_tables import SUBJECT_COLUMN, FileIndex

# Of several such columns, the first in this list holds the labels.
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", "classid", "diagnosis", "dx")
SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "datasets", "partition", "usage")
ROW_NUMBER_COLUMNS = ("", "unnamed0", "index", "id")
UNKNOWN_LABELS = ("", "n/a", "#n/a", "nan", "null")  # "None" and "-" may well be classes.
MOST_FRACTIONS = 10  # A few, such as the grades 0.5 and 1.5, are classes.
ONE_HOT_CELLS = ("0", "1", "0.0", "1.0")
TEXT_TABLE = re.compile(r"label|annot|class|train|val|test", re.IGNORECASE)
TABLE_FOLDER = re.compile(r"labels?|annotations?|meta(data)?|splits?", re.IGNORECASE)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


class Label(NamedTuple):
    name: str
    split: str | None


class _Row(NamedTuple):
    file_name: str
    labels: list[str]
    split: str | None


def split_named_by(name: str) -> str | None:
    """Return the split that a name such as train_images or valLabels.csv speaks of."""
    splits = {SPLIT_OF_NAME.get(word.lower()) for word in WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def find_tables(folders: Collection[Path]) -> list[Path]:
    """Return the tables in the `folders` that may hold labels. Kaggle's sample submission holds made-up ones."""
    inner = [inner for folder in folders for inner in subfolders(folder) if TABLE_FOLDER.fullmatch(inner.name)]
    tables = []
    for folder in dict.fromkeys([*folders, *inner]):
        for file in entries(folder):
            suffix = file.suffix.lower()
            is_table = suffix in SUFFIXES or (suffix == ".txt" and TEXT_TABLE.search(file.stem))
            if is_table and "submission" not in file.name.lower() and file.is_file():
                tables.append(file)
    return tables


def read_labels(
    tables: Sequence[Path], files: Sequence[Path], root: Path, column: str | None, bad_files: BadFiles
) -> tuple[dict[Path, Label], list[str]]:
    """Return the label of each of the `files` that the `tables` list, and remarks on the rows that have no file."""
    index = FileIndex(files)
    split_of_folder = {folder: _split_of_path(folder, root) for folder in {file.parent for file in files}}
    labels: dict[Path, Label] = {}
    remarks = []
    for table_file in tables:
        missing = []
        for row in _read_rows(table_file, index, root, column):
            found = [files[number] for number in index.find(row.file_name)]
            found = [file for file in found if split_of_folder[file.parent] == (row.split or "train")] or found
            if len(found) > 1:
                raise DataError(
                    f"{row.file_name!r} in {table_file} could be {found[0]} or {found[1]}. Give its folder."
                )
            if not found:
                missing.append(row.file_name)
            elif len(row.labels) > 1:
                bad_files.add(found[0], f"{table_file.name} gives it several classes: {', '.join(row.labels)}")
            elif row.labels:
                folder_split = split_of_folder[found[0].parent]
                split = folder_split if folder_split in ("val", "test") else row.split
                _add_label(labels, found[0], Label(row.labels[0], split), bad_files)
        remarks += remark_on(missing, f"row(s) of {table_file} have no file")
    return labels, remarks


def _add_label(labels: dict[Path, Label], file: Path, label: Label, bad_files: BadFiles) -> None:
    earlier = labels.get(file, label)
    if earlier.name != label.name:
        bad_files.add(file, f"it is listed with several classes: {earlier.name} and {label.name}")
    elif earlier.split and label.split and earlier.split != label.split:
        bad_files.add(file, f"it is listed for both {earlier.split} and {label.split}")
    labels[file] = Label(label.name, label.split or earlier.split)


def _split_of_path(path: Path, root: Path) -> str | None:
    parts = path.relative_to(root).parts if path.is_relative_to(root) else [path.name]
    return next(filter(None, map(split_named_by, parts)), None)


def _read_rows(file: Path, index: FileIndex, root: Path, column: str | None) -> Iterator[_Row]:
    """A table that names none of the files, or has no labels for them, has no rows."""
    if file.suffix.lower() == ".txt" and not index.is_mentioned_in(file):  # It may be no table at all.
        return
    table = Table(file, is_data=index.names_a_file)
    file_column = index.naming_column(table)
    if file_column is None:
        return
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in table.header]
    split_column = _find_split_column(table, titles)
    others = [
        number
        for number, title in enumerate(titles)
        if number not in (file_column, split_column)
        and title not in ROW_NUMBER_COLUMNS
        and not SUBJECT_COLUMN.fullmatch(title)
    ]
    table_split = _split_of_path(file, root)
    labels = _labels_of_rows(table, titles, others, column, is_needed=table_split != "test")
    for cells, row_labels in zip(table.rows, labels, strict=False):
        split = table_split if split_column is None else SPLIT_OF_NAME[cells[split_column].lower()]
        yield _Row(cells[file_column], row_labels, split)


def _find_split_column(table: Table, titles: list[str]) -> int | None:
    for number, title in enumerate(titles):
        if title in SPLIT_COLUMNS and all(row[number].lower() in SPLIT_OF_NAME for row in table.rows):
            return number
    return None


def _labels_of_rows(
    table: Table, titles: list[str], others: list[int], column: str | None, is_needed: bool
) -> list[list[str]]:
    """Return each row's labels. `others` are the columns that could hold them. A test split need not have any."""
    named = [titles.index(title) for title in LABEL_COLUMNS if title in titles and titles.index(title) in others]
    if column:
        if not is_needed and column.lower() not in map(str.lower, table.header):
            return []
        return _read_column(table, table.find_column(column))
    if named:
        return _read_column(table, named[0])
    not_one_hot = [(number, row[number]) for number in others for row in table.rows if row[number] not in ONE_HOT_CELLS]
    if len(others) > 1 and table.has_header and not not_one_hot:
        return [[table.header[number] for number in others if float(row[number])] for row in table.rows]
    if len(others) == 1 or (others and not table.has_header):
        return _read_column(table, others[0])
    if others and is_needed:
        choices = ", ".join(table.header[number] for number in others)
        number, cell = not_one_hot[0]
        raise DataError(
            f"Cannot tell which column of {table.file} holds the classes. Name one with --label: {choices}. "
            f"For a column for each class, all of these must hold 0 or 1, but {table.header[number]!r} has {cell!r}."
        )
    return []


def _read_column(table: Table, column: int) -> list[list[str]]:
    """A spreadsheet or pandas may have written the class 3 as 3.0."""
    cells = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_name(row[column])) for row in table.rows]
    fractions = [cell for cell in cells if re.fullmatch(r"-?\d*[.,]\d+", cell)]
    if len(set(fractions)) > MOST_FRACTIONS:
        raise DataError(
            f"The column {table.header[column]!r} of {table.file} holds quantities such as {fractions[0]}, and no "
            "classes. Name another with --label."
        )
    return [[] if cell.lower() in UNKNOWN_LABELS else [cell] for cell in cells]
