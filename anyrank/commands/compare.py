"""`anyrank compare`: the options in which runs differ beside their scores, and one page with their curves."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from anyrank.trainers import UsageError
from anyrank.trainers.checkpoint.run_folder import write_file
from anyrank.trainers.metrics.charts import Chart, Curve, make_chart
from anyrank.trainers.metrics.pages import template_environment

from .compare_rows import notes_on_differences
from .compare_tables import Table, table_of_groups, table_of_runs
from .compared_runs import ComparedRun, read_runs

GROUPS_TITLE = "Mean ± standard deviation over seeds and folds"
MARKER = Markup('<meta name="generator" content="anyrank compare">')  # Only a file with this may be replaced.
LOG_SCALE_FROM = 100  # On a linear scale, one run that diverges would flatten all the other curves.
COLUMN_GAP = "  "


def compare_runs(folders: list[Path], page: Path) -> str:
    """Write the `page`, and return the text to print."""
    runs = read_runs(folders)
    _require_replaceable(page)
    run_table = table_of_runs(runs)
    run_table.notes.extend(notes_on_differences(runs))
    group_table = table_of_groups(runs)

    template = template_environment().get_template("compare.html")
    html = template.render(
        marker=MARKER,
        title="1 run" if len(runs) == 1 else f"{len(runs)} runs",
        names=[run.name for run in runs],
        runs=run_table,
        groups=group_table,
        groups_title=GROUPS_TITLE,
        charts=_charts(runs),
    )
    write_file(page, html)

    paragraphs = [_format_table(run_table)]
    if run_table.notes:
        paragraphs.append("\n".join(map(_printable, run_table.notes)))
    if group_table.rows:
        paragraphs.append(f"{GROUPS_TITLE}:\n{_format_table(group_table)}")
    if group_table.notes:
        paragraphs.append("\n".join(map(_printable, group_table.notes)))
    paragraphs.append(f"Wrote {_printable(str(page))}")
    return "\n\n".join(paragraphs)


def _require_replaceable(page: Path) -> None:
    beginning = b""
    try:
        if not page.exists():
            return
        if page.is_file():
            with page.open("rb") as stream:
                beginning = stream.read(200)
    except OSError as error:
        raise UsageError(f"Cannot write {page}: {error.strerror}.") from None
    if MARKER.encode() not in beginning:
        raise UsageError(f"{page} exists, and is not a page of `anyrank compare`. Name another file with --out.")


def _charts(runs: Sequence[ComparedRun]) -> list[Chart]:
    """Return a chart for each validation score and then for each training score, with a curve for each run."""
    curves_by_column: dict[str, dict[str, Curve]] = {}
    for run in runs:
        for row in run.rows:
            for column, value in row.items():
                if column.startswith(("val/", "train/")) and isinstance(value, int | float):
                    curves = curves_by_column.setdefault(column, {})
                    curves.setdefault(run.name, []).append((row["step"], value))
    columns = sorted(curves_by_column, key=lambda column: column.startswith("train/"))
    return [make_chart(column, curves_by_column[column], log_scale_from=LOG_SCALE_FROM) for column in columns]


def _format_table(table: Table) -> str:
    """Align the columns. Those that do not fit the terminal go into further blocks, each after the first column."""
    columns = []
    for cells in zip(table.columns, *table.rows, strict=True):
        texts = [_printable(cell) for cell in cells]
        width = max(map(len, texts))
        columns.append([text.ljust(width) for text in texts])

    terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    names = columns[0]
    blocks = [names]  # Each block is a list of lines.
    for column in columns[1:]:
        fits = len(blocks[-1][0] + COLUMN_GAP + column[0]) <= terminal_width
        if not fits and blocks[-1] is not names:
            blocks.append(names)
        blocks[-1] = [line + COLUMN_GAP + cell for line, cell in zip(blocks[-1], column, strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)


def _printable(text: str) -> str:
    """Spell out line breaks and escape codes, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
