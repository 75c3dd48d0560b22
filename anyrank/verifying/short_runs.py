"""The runs that `anyrank verify` compares. Each has a few steps, and writes down what is compared after every one."""

import io
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import Subset

from anyrank.job import train_in_subprocesses
from anyrank.recipes import RecipeSource, build_recipe
from anyrank.run import Run
from anyrank.trainers import Options, Recipe, RunError
from anyrank.trainers.batching.loaders import options_as_used
from anyrank.trainers.batching.sampler import evenly_spaced
from anyrank.trainers.batching.stream import Stream

from .lockstep import Lockstep
from .recorder import install_recorder

EPOCHS = 2  # For each phase.


class Verdict(NamedTuple):
    """How a run compares with the reference run."""

    measure: str  # A few words, such as the largest gap.
    mismatch: str | None = None  # Where it first differs.


def train_briefly(
    options: Options,
    source: RecipeSource,
    reference_folder: Path | None,
    out: Path,
    world_size: int,
    steps_done: int = 0,
    **changes: Any,
) -> Run:
    options = options.model_copy(update={"out": out, **changes})
    lockstep = None if options.shards else Lockstep(out, reference_folder, steps_done)
    build = partial(_prepare_rank, source=source, reference_folder=reference_folder, lockstep=lockstep)
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status, _ = train_in_subprocesses(build, options, world_size)
        _require_success(status)
    except RunError as error:
        print(output.getvalue(), end="")
        raise type(error)(f"On {count_processes(world_size)}: {error}") from None
    return Run(out)


def _require_success(status: int) -> None:
    """A job that a signal has stopped exits with 128 plus the signal's number. Only Ctrl-C is an interrupt."""
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise RunError(f"The run was stopped by {signal.Signals(status - 128).name} before it could be compared.")


def _prepare_rank(
    options: Options, source: RecipeSource, reference_folder: Path | None, lockstep: Lockstep | None
) -> Recipe:
    """This runs in each process of the job, and returns the recipe to train."""
    install_recorder(reference_folder)
    recipe = _shortened_recipe(options, source)
    return lockstep.attach(recipe) if lockstep else recipe


def _shortened_recipe(options: Options, source: RecipeSource) -> Recipe:
    """An epoch has three steps. The last has two samples, which leaves a third process without any."""
    recipe = build_recipe(options, source)
    batch_size = options_as_used(options, recipe).batch_size
    train = recipe.train
    sampler = recipe._batching.sampler
    if sampler:
        sampler.shorten(3 if sampler.yields_batches else 2 * batch_size + 2)
    else:
        train = _subset(train, 2 * batch_size + 2)
    return replace(
        recipe,
        train=train,
        val=_subset(recipe.val, batch_size + 2),
        test=None,
        phases=[replace(phase, epochs=EPOCHS) for phase in recipe.phases],
        pictures=None,
    )


def _subset(dataset: Any, count: int) -> Any:
    if isinstance(dataset, Stream):
        dataset.limit = count
        return dataset
    return Subset(dataset, evenly_spaced(len(dataset), count)) if dataset else None


def findings_of(*runs: Run) -> dict[str, str]:
    """Return the id of each warning, by its text. A few steps cannot judge whether the data is slow."""
    findings = [finding for run in runs for finding in run.summary["findings"]]
    return {
        finding["message"]: finding["id"] for finding in findings if finding["id"] not in ("slow-data", "out-of-memory")
    }


def count_processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
