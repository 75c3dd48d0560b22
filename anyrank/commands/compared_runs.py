"""Reading the runs for `anyrank compare`. This needs neither their weights, nor their data, nor their recipe files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyrank.config.validation import check_options
from anyrank.custom.options import CustomOptions
from anyrank.trainers import Options, Tag, UsageError
from anyrank.trainers.checkpoint.config_file import read_options
from anyrank.trainers.checkpoint.migrations import migrate_summary
from anyrank.trainers.checkpoint.run_folder import CONFIG, SUMMARY, json_safe, read_metrics
from anyrank.zoo import ZOO


@dataclass(frozen=True)
class ComparedRun:
    name: str
    options: dict[str, Any]  # Only those that can change the result.
    status: str
    steps: int
    scores: dict[str, float | None]  # The keys are like "val loss". None stands for NaN and infinity.
    rows: list[dict[str, Any]]  # The rows of metrics.jsonl.
    has_chosen_weights: bool  # Whether validation has chosen the weights that were scored.
    changes: list[str]  # What was changed when the run resumed.


def read_runs(paths: Sequence[Path]) -> list[ComparedRun]:
    """Read each folder once. Files are passed over, since a glob such as runs/* catches them too."""
    folders = []
    for path in paths:
        try:
            if not path.is_file():
                _require_run(path)
                folders.append(path.resolve())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if not folders:
        raise UsageError("compare takes the folders of runs, such as runs/*, but was given only files.")
    folders = list(dict.fromkeys(folders))
    return [_read_run(folder, _unique_name(folder, folders)) for folder in folders]


def _require_run(folder: Path) -> None:
    if not folder.exists():
        raise UsageError(f"{folder} does not exist.")
    for name in (CONFIG, SUMMARY):
        if not (folder / name).is_file():
            raise UsageError(f"{folder} holds no run: it has no {name}. Leave it out, or name the runs inside it.")


def _unique_name(folder: Path, folders: Sequence[Path]) -> str:
    """Return the folder's name, after as many of its parents as it takes to tell it from the other `folders`."""
    others = [other for other in folders if other != folder]
    length = 1
    while any(other.parts[-length:] == folder.parts[-length:] for other in others):
        length += 1
    return str(Path(*folder.parts[-length:]))


def _read_run(folder: Path, name: str) -> ComparedRun:
    options = _options_that_matter(read_options(folder / CONFIG))
    try:
        summary = json_safe(migrate_summary(json.loads((folder / SUMMARY).read_bytes())))
        rows = [json_safe(row) for row in read_metrics(folder)]
        status = str(summary["status"])
        steps = int(summary["steps"])
        val = summary["val"]
        changes = list(map(str, summary["changes"]))
        if status == "running" and rows:
            # The summary is still that of the job's start, and the rows are newer.
            steps = rows[-1]["step"]
            val = _latest_validation(rows)
        scores = {f"val {score}": value for score, value in val.items()}
        scores |= {f"test {score}": value for score, value in summary["test"].items()}
    except OSError as error:
        raise UsageError(f"Cannot read the run in {folder}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{folder / SUMMARY} is damaged, or is not the summary of a run. Leave it out.") from None
    return ComparedRun(name, options, status, steps, scores, rows, bool(summary.get("best_epoch")), changes)


def _latest_validation(rows: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    for row in reversed(rows):
        scores = {column.removeprefix("val/"): value for column, value in row.items() if column.startswith("val/")}
        if scores:
            return scores
    return {}


def _options_that_matter(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the options that can change a result."""
    model = str(stored.get("model"))
    cls: type[Options] = ZOO[model].options_class if model in ZOO else CustomOptions
    known = {name: value for name, value in stored.items() if name in cls.model_fields}
    # The other keys are the parameters of a recipe's function. They stay text.
    options = stored | check_options(cls, known).stored()

    # A resumed run may find its recipe and its files in a new place. Between two runs, those may really differ.
    harmless = cls.tagged(Tag.MAY_CHANGE) - cls.tagged(Tag.PATH) - {"model"}
    return {name: value for name, value in options.items() if name not in harmless}
