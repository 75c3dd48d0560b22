"""Finding the logged step at which two runs first differ."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Rows = Sequence[Mapping[str, Any]]
HASH = "weights_sha256"


class Difference(NamedTuple):
    step: int
    column: str


def first_difference(rows: Rows, other_rows: Rows) -> Difference | None:
    """Compare the hashes and the scores of the steps that both runs have logged, to the last bit."""
    other_by_step = {row["step"]: row for row in other_rows}
    previous_steps = _previous_steps(rows)
    other_previous_steps = _previous_steps(other_rows)
    for row in rows:
        step = row["step"]
        if step not in other_by_step:
            continue
        prefixes = [HASH, "val/"]
        if previous_steps[step] == other_previous_steps[step]:  # A training score is a mean since the row before.
            prefixes.append("train/")
        other_row = other_by_step[step]
        for column, value in row.items():
            if column.startswith(tuple(prefixes)) and other_row.get(column, value) != value:
                return Difference(step, column)
    return None


def _previous_steps(rows: Rows) -> dict[int, int]:
    steps = sorted({row["step"] for row in rows})
    return dict(zip(steps, [0, *steps], strict=False))
