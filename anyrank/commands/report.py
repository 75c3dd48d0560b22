"""`anyrank report`: a run's page, written again from its folder."""

from functools import partial
from pathlib import Path

from markupsafe import Markup

from anyrank.configuration import resolve_options
from anyrank.job import evaluation_job
from anyrank.recipes import build_recipe
from anyrank.run import Run
from anyrank.trainers import RunError, warn
from anyrank.trainers.checkpoint.run_folder import REPORT, write_file
from anyrank.trainers.checkpoint.weights import read_weights
from anyrank.trainers.metrics.report import pictures_in_report, render_pictures, render_report
from anyrank.zoo import ZOO


def write_report(folder: Path) -> Path:
    """This runs no code of the user's. So only a zoo model gets new pictures, and only with its data and weights."""
    run = Run(folder)
    file = folder / REPORT
    pictures = pictures_in_report(file.read_text("utf-8", "replace") if file.exists() else "")
    try:
        if run.options["model"] in ZOO:
            pictures = _draw_pictures(run)
    except RunError as error:
        warn(f"No new pictures. {error}")
    write_file(file, render_report(folder.resolve().name, run.summary, run.history, pictures, run.options))
    return file


def _draw_pictures(run: Run) -> Markup:
    weights = read_weights(run.folder)
    precision = "fp64" if run.options["precision"] == "fp64" else "fp32"
    options = resolve_options(run.options | {"precision": precision, "init": None, "compile": False})
    build = partial(build_recipe, facts=weights.facts)
    with evaluation_job(build, options, weights, same_data=True, in_process=True) as (evaluator, step):
        return render_pictures(evaluator.pictures(options, step))
