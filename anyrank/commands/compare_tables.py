"""The two tables of `anyrank compare`: a row for each run, and a row for each group of seeds or folds."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anyrank.trainers.metrics.pages import as_text
from anyrank.trainers.options import parse_fold

from .compared_runs import ComparedRun

REPEATS = ("seed", "split_seed", "fold")  # Runs that differ only in these are repeats of one experiment.
ABSENT = "-"
OPTIMISTIC = "The val scores also chose the best epoch, so they are optimistic. Publish those of a test split."

Runs = Sequence[ComparedRun]


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    notes: list[str]


def table_of_runs(runs: Runs) -> Table:
    options = _differing_options(runs)
    scores = _score_names(runs)
    shows_status = any(run.status != "done" for run in runs)

    rows = []
    for run in runs:
        row = [run.name, *(_option_text(run, name) for name in options)]
        if shows_status:
            row.append("" if run.status == "done" else run.status)
        row.append(str(run.steps))
        row.extend(_score_text(run, name) for name in scores)
        rows.append(row)
    status_column = ["status"] if shows_status else []
    notes = [f"{run.name}: {change}" for run in runs for change in run.changes]
    if any(run.has_chosen_weights for run in runs):
        notes.append(OPTIMISTIC)
    return Table(["run", *options, *status_column, "steps", *scores], rows, notes)


def table_of_groups(runs: Runs) -> Table:
    """Return the mean and the standard deviation of the runs that differ only in their seeds and folds."""
    options = [name for name in _differing_options(runs) if name not in REPEATS]
    runs_by_options: dict[tuple[str, ...], list[ComparedRun]] = {}
    for run in runs:
        key = tuple(_option_text(run, name) for name in options)
        runs_by_options.setdefault(key, []).append(run)
    groups = {key: group for key, group in runs_by_options.items() if len(group) > 1}
    scores = _score_names([run for group in groups.values() for run in _counted_runs(group)])

    rows = []
    notes = []
    for key, group in groups.items():
        name = f"{group[0].name} +{len(group) - 1}"
        counted = _counted_runs(group)
        rows.append([name, *key, str(len(counted)), *(_mean_text(counted, score) for score in scores)])
        remarks = [*_on_unfinished(group), *_on_missing_scores(counted), *_on_repeats(counted)]
        notes += [f"{name}: {remark}" for remark in remarks]
    return Table(["group", *options, "n", *scores], rows, notes)


def _counted_runs(group: Runs) -> Runs:
    """Unfinished runs would distort the mean, so they count only if there are no others."""
    return [run for run in group if run.status == "done"] or group


def _differing_options(runs: Runs) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.options)
    if all(run.options["fold"] for run in runs):
        del names["val_fraction"]  # --fold overrides it.
    return [name for name in names if _differs(runs, name)]


def _differs(runs: Runs, option: str) -> bool:
    """Only the models that have an option are compared. That another model lacks it is no news."""
    models = {run.options["model"] for run in runs if option in run.options}
    texts = {_option_text(run, option) for run in runs if run.options["model"] in models}
    return len(texts) > 1


def _option_text(run: ComparedRun, option: str) -> str:
    """Unlike a score, an option is never rounded."""
    if option not in run.options:
        return ABSENT
    value: Any = run.options[option]
    if value is None or value == []:
        return "none"
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).removeprefix(f"{Path.cwd()}{os.sep}")


def _score_names(runs: Runs) -> list[str]:
    """Return the names of the validation scores, and then those of the test scores."""
    names = dict.fromkeys(name for run in runs for name in run.scores)
    return sorted(names, key=lambda name: name.startswith("test "))


def _score_text(run: ComparedRun, score: str) -> str:
    if score not in run.scores:
        return ABSENT
    return as_text(run.scores[score]) or "nan"


def _mean_text(runs: Runs, score: str) -> str:
    values = [run.scores.get(score) for run in runs]
    numbers = [float(value) for value in values if value is not None]
    if not numbers:
        return ABSENT
    text = as_text(statistics.mean(numbers))
    if len(numbers) > 1:
        text += f" ± {statistics.stdev(numbers):.2g}"
    if len(numbers) < len(runs):
        text += f" (n={len(numbers)})"
    return text


def _on_unfinished(group: Runs) -> list[str]:
    unfinished = [f"{run.name} ({run.status})" for run in group if run.status != "done"]
    if len(unfinished) == len(group):
        return ["All its runs are unfinished, so these are their scores so far."]
    if unfinished:
        return [f"Unfinished runs are left out: {', '.join(unfinished)}."]
    return []


def _on_missing_scores(runs: Runs) -> list[str]:
    remarks = []
    for run in runs:
        missing = [score for score in _score_names(runs) if run.scores.get(score) is None]
        if missing:
            remarks.append(f"{run.name} has no number for {', '.join(missing)}, and is left out there.")
    return remarks


def _on_repeats(runs: Runs) -> list[str]:
    """Return what keeps the runs from being one whole cross-validation, or independent repeats."""
    remarks = []
    if len({(run.options["seed"], run.options["fold"]) for run in runs}) < len(runs):
        remarks.append("Some runs have the same seed and fold, which makes the spread look too small.")

    folds = [parse_fold(run.options["fold"]) for run in runs if run.options["fold"]]
    if not folds:
        return remarks
    counts = {count for _, count in folds}
    if len(counts) > 1 or len(folds) < len(runs):
        return [*remarks, "Its runs are not all folds of one cross-validation."]
    count = counts.pop()
    missing = [f"{number}/{count}" for number in range(1, count + 1) if (number, count) not in folds]
    if missing:
        remarks.append(f"The mean lacks the fold(s) {', '.join(missing)}.")
    return remarks
