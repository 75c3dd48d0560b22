"""CSV files in which text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from anyrank.trainers.checkpoint.run_folder import write_file

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        writer.writerow(map(_as_cell, row))
    write_file(file, text.getvalue())


def _as_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else float(f"{value:.8g}")
    if isinstance(value, str) and value.lstrip(" \n").startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value
