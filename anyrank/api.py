"""`train`, `load` and `verify`, for scripts and notebooks."""

import os
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .configuration import options_from_keywords
from .custom.factory import RecipeFactory
from .custom.options import CustomOptions, recipe_name
from .job import run_job_in_process, train_in_subprocesses
from .launch.launchers import exit_with_launcher, is_launched_rank, processes_to_start, require_same_accumulation
from .recipes import RecipeSource, build_recipe
from .run import Run
from .trainers import Options, RunError, UsageError
from .trainers.distributed import pickling
from .trainers.distributed.context import run_on_main_rank
from .trainers.locations import recipe_frames
from .verifying.comparison import find_mismatch


def train(recipe: RecipeSource = None, /, **options: Any) -> Run:
    """Train a zoo model by its name, a `Recipe`, a function that returns one, or "FILE.py:FUNCTION".

    `options` are those of `anyrank train`, such as `epochs=3, processes=2`, and the function's own parameters. A model
    that the caller holds ends up with the trained weights, on any number of processes. Ctrl-C saves, and then raises
    KeyboardInterrupt.
    """
    source, resolved = _resolve(recipe, options)
    require_same_accumulation(resolved.accumulate)
    build = partial(build_recipe, source=source)
    world_size = processes_to_start(resolved.processes)
    if world_size > 1:
        status, folder = train_in_subprocesses(build, resolved, world_size)
        run = Run(folder, source)
        run._secrets = resolved.secrets()
        if source is not None:
            _ = run.model  # Building the model now loads the trained weights into one that the caller holds.
    else:
        if is_launched_rank():
            exit_with_launcher()
        status, folder, model = run_job_in_process(build, resolved)
        run = run_on_main_rank(lambda: Run(folder))  # Other machines may not see the folder.
        run._source = source  # This stays out of the broadcast, since each rank has its own.
        run._secrets = resolved.secrets()
        run.model = model.cpu().eval()

    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"saved at step {run.summary['steps']} in {folder}")
    if status:
        raise SystemExit(status)  # The signal was meant to end the program.
    return run


def load(folder: str | os.PathLike[str], recipe: RecipeSource = None) -> Run:
    """Open a run's folder. `.model` and `.predict` need `recipe` only if the run's own cannot be found again."""
    return Run(Path(folder).expanduser(), recipe)


def verify(recipe: RecipeSource = None, /, processes: Sequence[int] = (), **options: Any) -> None:
    """Do what `anyrank verify` does, and raise `RunError` on a mismatch."""
    source, resolved = _resolve(recipe, options)
    mismatch = find_mismatch(resolved, processes, source)
    if mismatch:
        raise RunError(mismatch)


def _resolve(recipe: RecipeSource, keywords: dict[str, Any]) -> tuple[RecipeSource, Options]:
    """Return the options, and the recipe itself unless the options can name it."""
    loading_code = (build_recipe.__code__, pickling.load.__code__)
    if any(frame.f_code in loading_code for frame in recipe_frames()):
        raise UsageError(
            "The recipe's file starts a run of its own while it is being loaded. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if recipe is None:
        return None, options_from_keywords(keywords)
    if isinstance(recipe, str | os.PathLike):
        return None, options_from_keywords(keywords | {"model": os.fspath(recipe)})

    options = options_from_keywords(keywords | {"model": recipe_name(recipe)})
    assert isinstance(options, CustomOptions)
    factory = RecipeFactory(recipe)
    factory.complete(options)  # A mistake shows before any process starts.
    return factory, options
