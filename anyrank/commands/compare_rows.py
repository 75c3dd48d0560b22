"""Finding the logged step at which two runs first differ."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from .compared_runs import ComparedRun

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


def notes_on_differences(runs: Sequence[ComparedRun]) -> list[str]:
    """Among more than two runs, each is compared only with the first that has the same options."""
    notes: dict[str, str] = {}
    for first, second in combinations(runs, 2):
        if len(runs) == 2 or first.options == second.options:
            notes.setdefault(second.name, _describe_pair(first, second))
    return list(notes.values())


def _describe_pair(first: ComparedRun, second: ComparedRun) -> str:
    both = f"{first.name} and {second.name}"
    difference = first_difference(first.rows, second.rows)
    if difference:
        return f"{both} first differ at logged step {difference.step}, in {difference.column}."

    hashes = {(row["step"], row[HASH]) for row in first.rows if HASH in row}
    common_hashes = hashes & {(row["step"], row.get(HASH)) for row in second.rows}
    if common_hashes:
        step, sha256 = max(common_hashes)
        return f"{both} do not differ. At step {step}, both have weights with the SHA-256 {sha256}."
    if {row["step"] for row in first.rows} & {row["step"] for row in second.rows}:
        return f"{both} do not differ in the scores that both have logged."
    return f"{both} have no logged step in common."
