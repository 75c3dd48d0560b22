"""Printing a table of results as they come in, and saving it."""

import argparse
import re
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from timing import Row, add_setup_flags, hardware

Measure = Callable[[], Iterable[Sequence[str]]]

JUDGED_COLUMNS = ["work", "anyrank", "beside", "takes", "result", "target", "aim"]


def judged(row: Row, target: str, aim: str) -> list[str]:
    """`target` begins with "at least" or "at most", or is empty."""
    if target:
        figure, limit = (float(re.findall(r"-?[\d.]+", text)[0]) for text in (row.ratio, target))
        is_met = figure >= limit if target.startswith("at least") else figure <= limit
        target = target if is_met else f"{target}: **missed**"
    return [*row, target, aim]


def make_parser(description: str | None, name: str, parts: Collection[str]) -> argparse.ArgumentParser:
    """Return the flags that every table has. `name` begins the name of its file."""
    file = Path("runs/benchmarks", f"{name}-{time.strftime('%Y-%m-%d-%H%M%S')}.md")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--out", type=Path, default=file)
    add_setup_flags(parser)
    return parser


def write_table(file: Path, columns: Sequence[str], parts: Mapping[str, Measure]) -> int:
    """A part that fails does not keep the later ones from running. Returns the exit status."""
    failures = []
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8") as stream:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=stream, flush=True)

        say(f"{hardware()}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for name, measure in parts.items():
            try:
                for row in measure():
                    say(f"| {' | '.join(row)} |")
            except Exception:
                failures.append(f"\n{name} has failed:\n\n```\n{traceback.format_exc()}```")
        for failure in failures:
            say(failure)
    print(f"\nSaved in {file}")
    return int(bool(failures))
