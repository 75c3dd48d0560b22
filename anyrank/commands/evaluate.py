"""`anyrank eval`: the scores of given weights, with the preprocessing that they were trained with."""

import json
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from anyrank.configuration import options_beside
from anyrank.inference.tables import write_csv
from anyrank.job import evaluation_job
from anyrank.recipes import build_recipe
from anyrank.trainers import Options, Recipe, Terms, UsageError
from anyrank.trainers.checkpoint.run_folder import BEST_WEIGHTS, SUMMARY, json_safe, run_folder_of
from anyrank.trainers.checkpoint.weights import read_weights
from anyrank.trainers.recipe import sample_name
from anyrank.zoo import ZOO

from .loading import choose_split


def print_scores(options: Options, split: str | None, cases_file: Path | None, *, overwrite: bool) -> None:
    """Every rank scores its share of the samples, and the main rank prints one JSON object."""
    if cases_file and cases_file.exists() and not overwrite:
        raise UsageError(f"{cases_file} exists. Choose another file for --cases, or pass --overwrite.")
    weights = read_weights(options.init or "")
    run_options = options_beside(Path(options.init or ""))
    if options.model in ZOO and not run_options and not options.names_other_data(options.model_dump(exclude_none=True)):
        raise UsageError(f"{options.init} lies in no run's folder, so say what to score with --data.")
    same_data = bool(run_options) and run_options.get("data") == options.data
    job = evaluation_job(partial(build_recipe, facts=weights.facts), options, weights, same_data=same_data)

    # Whatever the recipe prints goes to stderr, so that stdout holds nothing but the JSON.
    with redirect_stdout(sys.stderr), job as (evaluator, step):
        recipe = evaluator.recipe
        split = choose_split(recipe, split)
        dataset = getattr(recipe, split)
        if cases_file:
            scores, cases = evaluator.scores_and_own_cases(dataset, step)
        else:
            scores = evaluator.scores(dataset, step)
        if split != "train":
            scores |= evaluator.probe(dataset)
        if evaluator.distributed.is_main and cases_file:
            sample_names = [sample_name(dataset, index) for index in range(evaluator.sample_count)]
            _write_cases(cases_file, cases, sample_names, recipe)

    result: dict[str, Any] = scores | {"data": options.data, "part": split, "samples": evaluator.sample_count}
    if split == "val" and same_data and _has_best_weights(Path(options.init or "")):
        result["chose_the_weights"] = True
    if recipe.skipped:
        result["skipped"] = recipe.skipped
    if evaluator.distributed.is_main:
        print(json.dumps(json_safe(result)))


def _has_best_weights(weights: Path) -> bool:
    """Whether these are a run's best weights, and its validation has chosen them."""
    folder = run_folder_of(weights)
    if folder is None or (weights != folder and weights.name != BEST_WEIGHTS):
        return False
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return bool(json.loads((folder / SUMMARY).read_bytes())["best_epoch"])
    return False


def _write_cases(file: Path, cases: Terms, sample_names: list[str], recipe: Recipe) -> None:
    """Write a row for each sample. A classifier's terms `_label` and `_predicted` become the names of classes."""
    columns = {name: values.double().tolist() for name, values in cases.items() if not name.startswith("_")}
    for name in ("label", "predicted"):
        if f"_{name}" in cases and "classes" in recipe.facts:
            columns[name] = [recipe.facts["classes"][index] for index in cases[f"_{name}"]]
    write_csv(file, ["sample", *columns], zip(sample_names, *columns.values(), strict=True))
