"""A table of subjects, as spreadsheets and BIDS write it. Every cell stays text until a column is asked for."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bs4.dammit import UnicodeDammit

from ..errors import DataError, listing, reason_for
from ..folders import normalize_name, unify_spellings

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ("\t", ";", ",")
ENCODINGS = ("utf-8", "cp1252", "latin-1")  # These are tried in order on a file without a byte order mark.
ID_COLUMNS = ("participant_id", "subject_id", "subject", "participant", "id", "file", "filename")
MISSING = {"", "n/a", "na", "nan", "null", "none", "#n/a", "-", "?"}
NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)\+?")  # A final + is for capped ages, as in 89+.
THOUSAND_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}\+?")  # 1,234 and 1.234 can each be read in two ways.
GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(?:[.,'\u2019\s]\d{2,3})*[.,'\u2019\s]\d{3}(?:[.,]\d+)?")  # As in 1 234,5.
NUMBER_WITH_UNIT = re.compile(r"([$€£]?) ?[-+]?\d[\d.,]*\s?([%$€£°]|[^\W\d].*)?")
MAX_CLASSES_WITH_UNIT = 10  # A few values such as 1.5T and 3T are classes, but many are a quantity.
SUMMARY_IDS = {"total", "totals", "grand total", "sum", "mean", "average"}


class Target(NamedTuple):
    """A column to predict. Its values are quantities or, if it has `classes`, class indices."""

    name: str
    classes: tuple[str, ...] = ()


class Table:
    def __init__(self, file: Path, is_data: Callable[[str], bool] = lambda cell: False) -> None:
        """If a cell of the first row `is_data`, the table has no header, and its columns are called 1, 2 and so on."""
        self.file = file
        rows, self.delimiter, self.has_header = _read_rows(file, is_data)
        self.header, *self.rows = rows
        id_column = self._find_id_column()
        self._drop_units_and_totals(id_column)
        self.ids = unify_spellings(row[id_column] for row in self.rows)

    def _find_id_column(self) -> int:
        """Return the index of a column with one of the names in `ID_COLUMNS`, or else of the first that has text."""
        names = [name.lower() for name in self.header]
        for name in ID_COLUMNS:
            if name in names:
                return names.index(name)
        columns = zip(self.header, *self.rows, strict=True)
        has_text = [any(cells) for cells in columns]
        return has_text.index(True)

    def _drop_units_and_totals(self, id_column: int) -> None:
        """Leave out a row of units below the header, and a spreadsheet's sums at the end. They are no subjects."""
        while len(self.rows) > 1 and self.rows[-1][id_column].lower().rstrip(":") in SUMMARY_IDS:
            self.rows.pop()
        first, *others = self.rows
        is_only_row_without_id = not first[id_column] and all(row[id_column] for row in others)
        if others and is_only_row_without_id and all(_parse_number(cell) is None for cell in first):
            self.rows = others

    def find_column(self, name: str) -> int:
        """The case of `name` need not match."""
        lowercase_header = [normalize_name(title).lower() for title in self.header]
        lowercase_name = normalize_name(name).lower()
        if name in self.header:
            return self.header.index(name)
        if lowercase_name in lowercase_header:
            return lowercase_header.index(lowercase_name)
        similar = difflib.get_close_matches(name, self.header, 1)
        fix = f"Did you mean {similar[0]!r}?" if similar else f"It has {', '.join(self.header)}."
        raise DataError(f"{self.file} has no column {name!r}. {fix}")

    def column(self, name: str) -> list[str | None]:
        """Return a column's cells, with None for missing values."""
        index = self.find_column(name)
        cells = unify_spellings(row[index] for row in self.rows)
        return [None if cell.lower() in MISSING else cell for cell in cells]

    def target(self, name: str) -> tuple[Target, np.ndarray]:
        """Return a column as a target, with each row's value or NaN. Text, or just two numbers, makes classes."""
        cells = self.column(name)
        number_of = {cell: _parse_number(cell) for cell in cells if cell is not None}
        if len(number_of) < 2:
            raise DataError(f"The column {name!r} of {self.file} has fewer than two values, so nothing to predict.")
        self._require_plain_numbers(name, list(number_of))
        self._require_no_unit(name, list(number_of))
        texts = [cell for cell, number in number_of.items() if number is None]
        if texts and 2 * len(texts) < len(number_of):
            raise DataError(f"The column {name!r} of {self.file} holds numbers, but also:{listing(texts)}")
        if not texts and len(set(number_of.values())) > 2:
            values = [np.nan if cell is None else number_of[cell] for cell in cells]
            return Target(name), np.array(values)

        # Different spellings, such as "f" and "F" or "1" and "1.0", are the same class.
        if texts:
            uppercase = unify_spellings(cell.upper() for cell in number_of)
            class_of = dict(zip(number_of, uppercase, strict=True))
        else:
            class_of = {cell: f"{number:g}" for cell, number in number_of.items()}
        classes = tuple(sorted(set(class_of.values())))
        labels = [np.nan if cell is None else classes.index(class_of[cell]) for cell in cells]
        return Target(name, classes), np.array(labels)

    def _require_plain_numbers(self, name: str, cells: list[str]) -> None:
        """Refuse numbers in which a comma, a point or a space may separate the thousands."""
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
        ambiguous = [cell for cell in numbers if THOUSAND_OR_FRACTION.fullmatch(cell)]
        # A number such as 20,5 shows the column's decimal mark. Without one, it is the mark that suits the delimiter.
        telling = "".join(cell for cell in numbers if not THOUSAND_OR_FRACTION.fullmatch(cell))
        marks = set(telling) & set(".,")
        if not marks:
            marks = {","} if self.delimiter == ";" else {"."}
        if len(marks) == 2:
            marks = set()
        doubtful = [cell for cell in ambiguous if not marks & set(cell)]
        doubtful += [cell for cell in cells if GROUPED_NUMBER.fullmatch(cell) and not NUMBER.fullmatch(cell)]
        if doubtful:
            raise DataError(
                f"The column {name!r} of {self.file} has numbers that may have a separator of thousands. Write "
                f"thousands without one (1234), or give fractions a fourth decimal (1.2340):{listing(doubtful)}"
            )

    def _require_no_unit(self, name: str, cells: list[str]) -> None:
        """Refuse a column such as 31 years, 45 years and so on, in which each value would become a class."""
        matches = [NUMBER_WITH_UNIT.fullmatch(cell) for cell in cells]
        units = {match[1] or match[2] for match in matches if match}
        if not all(matches) or len(units) != 1 or any(NUMBER.fullmatch(cell) for cell in cells):
            return
        is_symbol = units <= set("%$€£°")
        if len(cells) > (2 if is_symbol else MAX_CLASSES_WITH_UNIT):
            raise DataError(
                f"The column {name!r} of {self.file} holds numbers with a unit, such as {cells[0]!r}. Remove the "
                "unit or, if they are classes, begin each with a letter."
            )

    def index(self, columns: Iterable[str]) -> dict[str, int]:
        """Return each id's first row, by its `normalize_name`. An id may repeat only if its rows agree in `columns`."""
        compared = [self.column(name) for name in columns]
        row_of_id: dict[str, int] = {}
        for row, subject in enumerate(self.ids):
            first_row = row_of_id.setdefault(normalize_name(subject), row)
            if any(cells[first_row] != cells[row] for cells in compared):
                raise DataError(
                    f"{self.file} has rows for {subject!r} that disagree. Give each scan a row under its file's "
                    "name, and name the subjects' column with --group."
                )
        return row_of_id


def read_text(file: Path) -> str:
    return UnicodeDammit(file.read_bytes(), user_encodings=ENCODINGS).unicode_markup or ""


def _read_rows(file: Path, is_data: Callable[[str], bool]) -> tuple[list[list[str]], str, bool]:
    """Return the header and the rows, the delimiter, and whether the header is the file's own.

    All rows have the same length. Blank rows and titles are left out.
    """
    try:
        text = re.sub(r"\Asep=.\r?\n", "", read_text(file))  # Excel may name the delimiter in a first line.
        candidates = {delimiter: _parse_csv(text, delimiter) for delimiter in DELIMITERS}
        if file.suffix.lower() == ".txt" and not any(map(_count_split_rows, candidates.values())):
            candidates = {" ": _parse_csv(text, " ")}
    except (OSError, csv.Error) as error:
        raise DataError(f"Cannot read the table {file}: {reason_for(error)}.") from error
    # The right delimiter is the one that splits the most rows.
    delimiter = max(candidates, key=lambda each: _count_split_rows(candidates[each]))
    rows = candidates[delimiter]
    rows = rows[_find_header(rows, is_data) :]
    has_header = not (rows and any(map(is_data, rows[0])))
    if not has_header:
        rows.insert(0, [str(number + 1) for number in range(len(rows[0]))])
    if rows:
        _require_closed_quotes(file, text, delimiter, width=len(rows[0]))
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
    return [(row + padding)[:width] for row in rows], delimiter, has_header


def _parse_csv(text: str, delimiter: str) -> list[list[str]]:
    """Return the rows that are not blank, with their cells stripped of spaces."""
    rows = []
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        cells = [cell.strip() for cell in row]
        if any(cells):
            rows.append(cells)
    return rows


def _require_closed_quotes(file: Path, text: str, delimiter: str, width: int) -> None:
    """Refuse a stray quotation mark, which makes one cell of everything up to the next mark or the end of the file."""
    lines = [*io.StringIO(text, newline=""), "\n"]  # Only an open quotation makes this last line a part of a cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for row in reader:
        is_never_closed = bool(row) and reader.line_num == len(lines)
        # A quoted note may have several lines, but they do not look like whole rows.
        whole_rows = [line for line in lines[start : reader.line_num] if line.count(delimiter) >= width - 1]
        if is_never_closed or len(whole_rows) > 1:
            raise DataError(
                f'Line {start + 1} of {file} opens a quotation mark (") and does not close it, so the rows below '
                f"would become part of one cell. Remove the mark or close it: {lines[start].strip()}"
            )
        start = reader.line_num


def _count_split_rows(rows: list[list[str]]) -> int:
    return sum(len(row) > 1 for row in rows)


def _find_header(rows: list[list[str]], is_data: Callable[[str], bool]) -> int:
    """Return the index of the first row that names an id column, or else of the first with several filled cells.

    If data comes first, return the first row above it that is about as wide, or else that of the data itself.
    """
    for index, row in enumerate(rows):
        if any(cell.lower() in ID_COLUMNS for cell in row):
            return index
        if any(map(is_data, row)):
            wide_rows = [above for above in range(index) if 2 * _count_filled(rows[above]) > _count_filled(row)]
            return wide_rows[0] if wide_rows else index
    for index, row in enumerate(rows):
        if _count_filled(row) > 1:
            return index
    return 0


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _parse_number(cell: str) -> float | None:
    match = NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    if not match:
        return None
    return float(match[1].replace(",", "."))
