"""A table of subjects, as spreadsheets and BIDS write it. Every cell stays text until a column is asked for."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bs4.dammit import UnicodeDammit

from ..errors import DataError, listing, reason_for

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ("\t", ";", ",")
ENCODINGS = ("utf-8", "cp1252", "latin-1")  # These are tried in order on a file without a byte order mark.
ID_COLUMNS = ("participant_id", "subject_id", "subject", "participant", "id", "file", "filename")
MISSING = {"", "n/a", "na", "nan", "null", "none", "#n/a", "-", "?"}
NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)\+?")  # A final + is for capped ages, as in 89+.


class Target(NamedTuple):
    """A column to predict. Its values are quantities or, if it has `classes`, class indices."""

    name: str
    classes: tuple[str, ...] = ()


class Table:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.header, *self.rows = _read_rows(file)
        id_column = self._find_id_column()
        self.ids = [row[id_column] for row in self.rows]

    def _find_id_column(self) -> int:
        """Return the index of a column with one of the names in `ID_COLUMNS`, or else of the first that has text."""
        names = [name.lower() for name in self.header]
        for name in ID_COLUMNS:
            if name in names:
                return names.index(name)
        columns = zip(self.header, *self.rows, strict=True)
        has_text = [any(cells) for cells in columns]
        return has_text.index(True)

    def column(self, name: str) -> list[str | None]:
        """Return a column's cells, with None for missing values. The case of `name` need not match."""
        lowercase_header = [title.lower() for title in self.header]
        if name in self.header:
            index = self.header.index(name)
        elif name.lower() in lowercase_header:
            index = lowercase_header.index(name.lower())
        else:
            similar = difflib.get_close_matches(name, self.header, 1)
            fix = f"Did you mean {similar[0]!r}?" if similar else f"It has {', '.join(self.header)}."
            raise DataError(f"{self.file} has no column {name!r}. {fix}")
        cells = [row[index] for row in self.rows]
        return [None if cell.lower() in MISSING else cell for cell in cells]

    def target(self, name: str) -> tuple[Target, np.ndarray]:
        """Return a column as a target, with each row's value or NaN. Text, or just two numbers, makes classes."""
        cells = self.column(name)
        number_of = {cell: _parse_number(cell) for cell in cells if cell is not None}
        if len(number_of) < 2:
            raise DataError(f"The column {name!r} of {self.file} has fewer than two values, so nothing to predict.")
        texts = [cell for cell, number in number_of.items() if number is None]
        if texts and 2 * len(texts) < len(number_of):
            raise DataError(f"The column {name!r} of {self.file} holds numbers, but also:{listing(texts)}")
        if not texts and len(set(number_of.values())) > 2:
            values = [np.nan if cell is None else number_of[cell] for cell in cells]
            return Target(name), np.array(values)

        # Different spellings, such as "f" and "F" or "1" and "1.0", are the same class.
        if texts:
            class_of = {cell: cell.upper() for cell in number_of}
        else:
            class_of = {cell: f"{number:g}" for cell, number in number_of.items()}
        classes = tuple(sorted(set(class_of.values())))
        labels = [np.nan if cell is None else classes.index(class_of[cell]) for cell in cells]
        return Target(name, classes), np.array(labels)

    def index(self, columns: Iterable[str]) -> dict[str, int]:
        """Return each id's first row. An id may repeat only if its rows agree in `columns`."""
        compared = [self.column(name) for name in columns]
        row_of_id: dict[str, int] = {}
        for row, subject in enumerate(self.ids):
            first_row = row_of_id.setdefault(subject, row)
            if any(cells[first_row] != cells[row] for cells in compared):
                raise DataError(
                    f"{self.file} has rows for {subject!r} that disagree. Give each scan a row under its file's "
                    "name, and name the subjects' column with --group."
                )
        return row_of_id


def _read_rows(file: Path) -> list[list[str]]:
    """Return the header and the rows, all of the same length, without blank rows and titles."""
    try:
        text = UnicodeDammit(file.read_bytes(), user_encodings=ENCODINGS).unicode_markup or ""
        text = re.sub(r"\Asep=.\r?\n", "", text)  # Excel may name the delimiter in a first line.
        candidates = [_parse_csv(text, delimiter) for delimiter in DELIMITERS]
    except (OSError, csv.Error) as error:
        raise DataError(f"Cannot read the table {file}: {reason_for(error)}.") from error
    rows = max(candidates, key=_count_split_rows)  # The right delimiter is the one that splits the most rows.
    rows = rows[_find_header(rows) :]
    if len(rows) < 2:
        raise DataError(f"{file} needs a row of column names, and below it a row for each subject.")

    header = rows[0]
    width = len(header)
    too_long = [",".join(row) for row in rows if any(row[width:])]
    if too_long:
        raise DataError(f"{file} has rows with more cells than it has columns. Quote their commas:{listing(too_long)}")
    for name, count in Counter(header).items():
        if name and count > 1:
            raise DataError(f"{file} has two columns called {name!r}. Rename one.")
    padding = [""] * width
    return [(row + padding)[:width] for row in rows]


def _parse_csv(text: str, delimiter: str) -> list[list[str]]:
    """Return the rows that are not blank, with their cells stripped of spaces."""
    rows = []
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        cells = [cell.strip() for cell in row]
        if any(cells):
            rows.append(cells)
    return rows


def _count_split_rows(rows: list[list[str]]) -> int:
    return sum(len(row) > 1 for row in rows)


def _find_header(rows: list[list[str]]) -> int:
    """Return the index of the first row that names an id column, or else of the first with several filled cells."""
    for index, row in enumerate(rows):
        if any(cell.lower() in ID_COLUMNS for cell in row):
            return index
    for index, row in enumerate(rows):
        filled = [cell for cell in row if cell]
        if len(filled) > 1:
            return index
    return 0


def _parse_number(cell: str) -> float | None:
    match = NUMBER.fullmatch(cell)
    if not match:
        return None
    return float(match[1].replace(",", "."))
