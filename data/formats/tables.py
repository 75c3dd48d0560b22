"""A table of subjects, as spreadsheets and BIDS write it. Every cell stays text until a column is asked for."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bs4.dammit import UnicodeDammit

from ..errors import DataError, listing

SUFFIXES = (".csv", ".tsv")
ENCODINGS = ("utf-8", "cp1252", "latin-1")  # of a file without a byte order mark
ID_COLUMNS = ("participant_id", "subject_id", "subject", "participant", "id", "file", "filename")
MISSING = {"", "n/a", "na", "nan", "null", "none", "#n/a", "-", "?"}
NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)\+?")  # ages are capped as 89+


class Target(NamedTuple):
    """A column to predict: a quantity, or if it has `classes`, the index of one."""

    name: str
    classes: tuple[str, ...] = ()


class Table:
    def __init__(self, file: Path) -> None:
        self.file, (self.header, *self.rows) = file, _read(file)
        names = [name.lower() for name in self.header]
        first = next(index for index in range(len(names)) if any(row[index] for row in (names, *self.rows)))
        self.ids = [row[next((names.index(name) for name in ID_COLUMNS if name in names), first)] for row in self.rows]

    def column(self, name: str) -> list[str | None]:
        names = [each.lower() for each in self.header]
        if name not in self.header and name.lower() not in names:
            close = difflib.get_close_matches(name, self.header, 1)
            cure = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(self.header)}."
            raise DataError(f"{self.file} has no column {name!r}. {cure}")
        index = self.header.index(name) if name in self.header else names.index(name.lower())
        return [None if row[index].lower() in MISSING else row[index] for row in self.rows]

    def target(self, name: str) -> tuple[Target, np.ndarray]:
        """Each row's value, or NaN. Text, and numbers with only two values, are classes."""
        cells = self.column(name)
        numbers = {cell: _number(cell) for cell in cells if cell is not None}
        if len(numbers) < 2:
            raise DataError(f"The column {name!r} of {self.file} has fewer than two values, so nothing to predict.")
        texts = [cell for cell, number in numbers.items() if number is None]
        if texts and 2 * len(texts) < len(numbers):
            raise DataError(f"The column {name!r} of {self.file} holds numbers, but also:{listing(texts)}")
        if not texts and len(set(numbers.values())) > 2:
            return Target(name), np.array([np.nan if cell is None else numbers[cell] for cell in cells])
        labels = [cell and (cell.upper() if texts else f"{numbers[cell]:g}") for cell in cells]
        classes = tuple(sorted(set(filter(None, labels))))
        return Target(name, classes), np.array([classes.index(label) if label else np.nan for label in labels])

    def index(self, columns: Iterable[str]) -> dict[str, int]:
        """Each id's row. An id may repeat only if its rows agree in `columns`."""
        cells = [self.column(name) for name in columns]
        rows: dict[str, int] = {}
        for row, subject in enumerate(self.ids):
            first = rows.setdefault(subject, row)
            if any(column[first] != column[row] for column in cells):
                raise DataError(
                    f"{self.file} has rows for {subject!r} that disagree. Give each scan a row under its file's "
                    "name, and name the subjects' column with --group."
                )
        return rows


def _read(file: Path) -> list[list[str]]:
    """The header and the rows, without blank rows and titles. The delimiter is the one that gives most cells."""
    try:
        text = UnicodeDammit(file.read_bytes(), user_encodings=ENCODINGS).unicode_markup or ""
        lines = re.sub(r"\Asep=.\r?\n", "", text)  # Excel's hint
        readings = [_cells(lines, delimiter) for delimiter in "\t;,"]
    except (OSError, csv.Error) as error:
        raise DataError(f"Cannot read the table {file}: {getattr(error, 'strerror', None) or error}.") from error
    rows = max(readings, key=lambda rows: sum(len(row) > 1 for row in rows))
    named = (number for number, row in enumerate(rows) if set(ID_COLUMNS) & {cell.lower() for cell in row})
    filled = (number for number, row in enumerate(rows) if sum(map(bool, row)) > 1)
    rows = rows[next(chain(named, filled), 0) :]
    if len(rows) < 2:
        raise DataError(f"{file} needs a row of column names, and below it a row for each subject.")
    width = len(rows[0])
    if ragged := [",".join(row) for row in rows if any(row[width:])]:
        raise DataError(f"{file} has rows with more cells than it has columns. Quote their commas:{listing(ragged)}")
    if twice := [name for name, count in Counter(filter(None, rows[0])).items() if count > 1]:
        raise DataError(f"{file} has two columns called {twice[0]!r}. Rename one.")
    return [[*row, *[""] * width][:width] for row in rows]


def _cells(text: str, delimiter: str) -> list[list[str]]:
    rows: Iterable[Sequence[str]] = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def _number(cell: str) -> float | None:
    match = NUMBER.fullmatch(cell)
    return float(match[1].replace(",", ".")) if match else None
