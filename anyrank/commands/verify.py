"""`anyrank verify`: a short run in fp64, repeated on other numbers of processes and through a stop and resume."""

import io
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import patch_environment
from torch.utils.data import Subset

from anyrank.launcher import train_in_subprocesses
from anyrank.recipes import RecipeSource, build_recipe
from anyrank.run import Run
from anyrank.trainers import Options, Recipe, RunError, UsageError
from anyrank.trainers.batching.sampler import evenly_spaced
from anyrank.trainers.checkpoint.serialization import read_checkpoint
from anyrank.trainers.distributed.context import uses_gpu
from anyrank.trainers.distributed.launch import is_launched_rank

TOLERANCE = 1e-9  # It is relative to a value's size, or absolute for values under 1.
EPOCHS = 2  # For each phase.
SHORT_RUN = {"precision": "fp64", "epochs": EPOCHS, "patience": None, "resume": False, "processes": None}
RECORD_EVERY_STEP = {"checkpoint_every": 1, "keep_checkpoints": 10**6, "log_every": 1, "wandb": "disabled"}


class Gap(NamedTuple):
    """How far one weight, buffer or score differs between two runs after one step."""

    step: int
    name: str
    size: float


def find_mismatch(options: Options, world_sizes: Sequence[int], source: RecipeSource = None) -> str | None:
    """Print each run's largest gap from the first run. Returns what to say about the first mismatch, or None."""
    if is_launched_rank():
        raise UsageError("verify starts its own processes. Run it without a launcher.")
    gpus = torch.cuda.device_count() if uses_gpu() else 0
    if not world_sizes:
        world_sizes = (1, 2) if gpus == 2 else (1, 2, 3)
    if min(world_sizes) < 1:
        raise UsageError("--processes takes one or more positive numbers, such as 1 2 3.")

    options = options.model_copy(update=SHORT_RUN | RECORD_EVERY_STEP)
    environment = patch_environment(ACCELERATE_USE_CPU="1") if max(world_sizes) > gpus else nullcontext()
    with environment, tempfile.TemporaryDirectory(prefix="anyrank-verify-") as folder:
        return _compare_runs(options, source, world_sizes, Path(folder))


def _compare_runs(options: Options, source: RecipeSource, world_sizes: Sequence[int], folder: Path) -> str | None:
    train = partial(_train_briefly, options, source)
    first_size, *other_sizes = world_sizes
    reference = train(folder / "reference", first_size)
    steps = reference.summary["steps"]
    print(f"{options.title}: {steps} steps in fp64 on {reference.summary['device']}, against {_processes(first_size)}")
    for warning in reference.summary["warnings"]:
        print(f"warning: {warning}")

    mismatches = []
    for world_size in other_sizes:
        run = train(folder / "other", world_size)
        mismatches.append(_compare(_processes(world_size), reference, run))
        shutil.rmtree(run.folder)

    stop_step = max(1, 2 * steps // 3)
    train(folder / "other", first_size, max_steps=stop_step)
    run = train(folder / "other", first_size, resume=True)
    mismatches.append(_compare(f"a stop at step {stop_step}", reference, run))
    return next(filter(None, mismatches), None)


def _train_briefly(options: Options, source: RecipeSource, out: Path, world_size: int, **changes: Any) -> Run:
    options = options.model_copy(update={"out": out, **changes})
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status, _ = train_in_subprocesses(partial(_shortened_recipe, source=source), options, world_size)
    except RunError as error:
        print(output.getvalue(), end="")
        raise type(error)(f"On {_processes(world_size)}: {error}") from None
    if status:
        raise KeyboardInterrupt
    return Run(out)


def _shortened_recipe(options: Options, source: RecipeSource) -> Recipe:
    """An epoch has three steps. The last has two samples, which leaves a third process without any."""
    recipe = build_recipe(options, source)
    return replace(
        recipe,
        train=_subset(recipe.train, 2 * options.batch_size + 2),
        val=_subset(recipe.val, options.batch_size + 2),
        test=None,
        phases=[replace(phase, epochs=EPOCHS) for phase in recipe.phases],
        pictures=None,
    )


def _subset(dataset: Any, count: int) -> Any:
    return Subset(dataset, evenly_spaced(len(dataset), count)) if dataset else None


def _compare(title: str, reference: Run, run: Run) -> str | None:
    """Print one line about `run`. If it differs from the reference, return where it first does."""
    gaps = list(_gaps(reference, run))
    too_large = [gap for gap in gaps if gap.size > TOLERANCE]
    largest = max(gaps, key=lambda gap: gap.size)
    verdict = "DIFFERS" if too_large else "same"
    where = f" in {largest.name}" if largest.size else ""
    print(f"  {title:18} {verdict:8} largest gap {largest.size:.1e}{where}", flush=True)
    if not too_large:
        return None

    first = too_large[0]
    if reference.summary["warnings"]:
        cause = "The warnings above may say why."
    elif first.size < 100 * TOLERANCE:
        cause = "A gap that starts so small may be rounding, which BatchNorm over a few values and Adam can magnify."
    else:
        cause = "Look for a result that depends on other samples: `anyrank check` finds those that five samples show."
    return f"With {title}, the run first differs at step {first.step}, in {first.name}, by {first.size:.1e}. {cause}"


def _gaps(reference: Run, run: Run) -> Iterator[Gap]:
    for expected_row, row in zip(reference.history, run.history, strict=True):
        expected = _values_after_step(reference, expected_row)
        actual = _values_after_step(run, row)
        for name, value in expected.items():
            yield Gap(row["step"], name, _gap(value, actual[name]))


def _values_after_step(run: Run, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return each weight and buffer in the model's order, and then each logged score."""
    checkpoint = read_checkpoint(run.folder / f"checkpoints/step-{row['step']:09d}.safetensors")
    scores = {name: value for name, value in row.items() if name.startswith(("train/", "val/"))}
    return checkpoint["model"] | scores


def _gap(expected: Any, actual: Any) -> float:
    """Return the largest difference between two tensors or numbers. A NaN in only one of them counts as infinite."""
    a = _as_tensor(expected)
    b = _as_tensor(actual)
    differs = (a != b) & ~(a.isnan() & b.isnan())
    gaps = (a - b).abs() / a.abs().clamp(min=1)
    return float(gaps.nan_to_num(math.inf)[differs].max()) if differs.any() else 0.0


def _as_tensor(value: Any) -> torch.Tensor:
    """metrics.jsonl stores NaN as null. complex128 holds the values of every other dtype."""
    return torch.as_tensor(math.nan if value is None else value, dtype=torch.complex128)


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
