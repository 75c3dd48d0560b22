"""Finding the logged step at which two runs first differ."""

from collections.abc import Sequence
from itertools import combinations

from anyrank.trainers.metrics.rows import HASH, first_difference

from .compared_runs import ComparedRun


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
