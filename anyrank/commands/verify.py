"""`anyrank verify`: a short run in fp64, repeated on other numbers of processes and through a stop and resume.

`lockstep.py` makes all runs take each step from the same weights, so that rounding cannot grow from step to step.
"""

import io
import math
import shutil
import signal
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

from anyrank.commands.lockstep import Directions, Lockstep, read_directions
from anyrank.launcher import train_in_subprocesses
from anyrank.recipes import RecipeSource, build_recipe
from anyrank.run import Run
from anyrank.trainers import Options, Recipe, RunError, UsageError
from anyrank.trainers.batching.loaders import with_loader_defaults
from anyrank.trainers.batching.sampler import evenly_spaced
from anyrank.trainers.batching.stream import Stream
from anyrank.trainers.checkpoint.serialization import read_checkpoint
from anyrank.trainers.distributed.context import uses_gpu
from anyrank.trainers.distributed.launch import is_launched_rank
from anyrank.trainers.distributed.process_state import threads_per_process

TOLERANCE = 1e-9  # It is relative to a value's size. `_gaps` says what counts as the size of a small value.
SMALLEST_GRADIENT = 1e-2  # As a share of the model's largest. A smaller gradient is measured as if it had this size.
RANKS_DIFFER = "differs between the ranks"  # The words with which a run warns that its ranks hold unequal weights.
SLOW_DATA = "waiting for data"  # The words of a warning about speed, which a few steps cannot judge.
EPOCHS = 2  # For each phase.
SHORT_RUN = {"precision": "fp64", "epochs": EPOCHS, "patience": None, "resume": False, "processes": None}
RECORD_EVERY_STEP = {"checkpoint_every": 1, "keep_checkpoints": 10**6, "log_every": 1, "log_with": []}


class Gap(NamedTuple):
    """How far one gradient, weight, buffer or score differs between two runs after one step."""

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
    if not options.threads:
        # A dataset's float32 transforms round differently on another number of threads, so all runs get the same.
        threads = max(1, threads_per_process() // max(world_sizes))
        options = options.model_copy(update={"threads": threads})
    if options.val_every:
        options = options.model_copy(update={"val_every": 2})
    if options.steps_per_epoch:
        options = options.model_copy(update={"steps_per_epoch": 3})
    environment = patch_environment(ACCELERATE_USE_CPU="1") if max(world_sizes) > gpus else nullcontext()
    with environment, tempfile.TemporaryDirectory(prefix="anyrank-verify-") as folder:
        return _compare_runs(options, source, world_sizes, Path(folder))


def _compare_runs(options: Options, source: RecipeSource, world_sizes: Sequence[int], folder: Path) -> str | None:
    first_size, *other_sizes = world_sizes
    reference = _train_briefly(options, source, None, folder / "reference", first_size)
    steps = reference.summary["steps"]
    print(f"{options.title}: {steps} steps in fp64 on {reference.summary['device']}, against {_processes(first_size)}")
    shown: set[str] = set()
    _show_new_warnings(reference.summary["warnings"], shown)
    mismatches = [_ranks_mismatch(_processes(first_size), reference.summary["warnings"])]

    train = partial(_train_briefly, options, source, reference.folder, folder / "other")
    for world_size in other_sizes:
        run = train(world_size)
        mismatches.append(_compare(_processes(world_size), reference, run, run.summary["warnings"], shown))
        shutil.rmtree(run.folder)

    stop_step = max(1, 2 * steps // 3)
    paused = train(first_size, max_steps=stop_step)
    run = train(first_size, steps_done=stop_step, resume=True)
    warnings = paused.summary["warnings"] + run.summary["warnings"]
    mismatches.append(_compare(f"a stop at step {stop_step}", reference, run, warnings, shown))
    return next(filter(None, mismatches), None)


def _train_briefly(
    options: Options,
    source: RecipeSource,
    reference_folder: Path | None,
    out: Path,
    world_size: int,
    steps_done: int = 0,
    **changes: Any,
) -> Run:
    options = options.model_copy(update={"out": out, **changes})
    build = partial(_shortened_recipe, source=source, lockstep=Lockstep(out, reference_folder, steps_done))
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status, _ = train_in_subprocesses(build, options, world_size)
        _require_success(status)
    except RunError as error:
        print(output.getvalue(), end="")
        raise type(error)(f"On {_processes(world_size)}: {error}") from None
    return Run(out)


def _require_success(status: int) -> None:
    """A job that a signal has stopped exits with 128 plus the signal's number. Only Ctrl-C is an interrupt."""
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise RunError(f"The run was stopped by {signal.Signals(status - 128).name} before it could be compared.")


def _shortened_recipe(options: Options, source: RecipeSource, lockstep: Lockstep) -> Recipe:
    """An epoch has three steps. The last has two samples, which leaves a third process without any."""
    recipe = build_recipe(options, source)
    batch_size = with_loader_defaults(options, recipe).batch_size
    train = recipe.train
    sampler = recipe._batching.sampler
    if sampler:
        sampler.shorten(3 if sampler.yields_batches else 2 * batch_size + 2)
    else:
        train = _subset(train, 2 * batch_size + 2)
    shortened = replace(
        recipe,
        train=train,
        val=_subset(recipe.val, batch_size + 2),
        test=None,
        phases=[replace(phase, epochs=EPOCHS) for phase in recipe.phases],
        pictures=None,
    )
    return lockstep.attach(shortened)


def _subset(dataset: Any, count: int) -> Any:
    if isinstance(dataset, Stream):
        return Stream(dataset.source, dataset.seed, limit=count)
    return Subset(dataset, evenly_spaced(len(dataset), count)) if dataset else None


def _compare(title: str, reference: Run, run: Run, warnings: Sequence[str], shown: set[str]) -> str | None:
    """Print one line about `run`, and its new warnings. If it differs, return where it first does."""
    gaps = list(_gaps(reference, run))
    too_large = [gap for gap in gaps if gap.size > TOLERANCE]
    ranks_mismatch = _ranks_mismatch(title, warnings)
    largest = max(gaps, key=lambda gap: gap.size)
    verdict = "DIFFERS" if too_large or ranks_mismatch else "same"
    where = f" in {largest.name}" if largest.size else ""
    print(f"  {title:18} {verdict:8} largest gap {largest.size:.1e}{where}", flush=True)
    _show_new_warnings(warnings, shown)
    if not too_large:
        return ranks_mismatch

    first = too_large[0]
    if any(SLOW_DATA not in warning for warning in warnings):
        cause = "The warnings above may say why."
    else:
        cause = "Look for a result that depends on other samples: `anyrank check` finds those that five samples show."
    return f"With {title}, the run first differs at step {first.step}, in {first.name}, by {first.size:.1e}. {cause}"


def _show_new_warnings(warnings: Sequence[str], shown: set[str]) -> None:
    for warning in warnings:
        if warning not in shown and SLOW_DATA not in warning:
            shown.add(warning)
            print(f"warning: {warning}", flush=True)


def _ranks_mismatch(title: str, warnings: Sequence[str]) -> str | None:
    """A checkpoint holds only the main rank's weights, so no gap shows whether the other ranks have the same."""
    for warning in warnings:
        if RANKS_DIFFER in warning:
            return f"With {title}, the ranks do not keep the same model. {warning}"
    return None


def _gaps(reference: Run, run: Run) -> Iterator[Gap]:
    """Yield the gaps of each step: first those of every rank's gradients, and then those of what the step left."""
    first_sizes: dict[str, float] = {}  # The largest gradient in the first step of each phase.
    for expected_row, row in zip(reference.history, run.history, strict=True):
        step = row["step"]
        expected = read_directions(reference.folder, step)

        # Some gradients are nothing but rounding, such as that of a bias before BatchNorm, so their own size is no
        # measure for them. That can be true of a whole step, which is why the phase's first step counts too.
        size = max(map(_largest_value, expected.values()), default=0.0)
        first_size = first_sizes.setdefault(row["phase"], size)
        smallest_size = SMALLEST_GRADIENT * max(size, first_size)
        for rank in range(run.summary["processes"]):
            yield from _direction_gaps(step, expected, read_directions(run.folder, step, rank), smallest_size)

        expected_values = _values_after_step(reference, expected_row)
        values = _values_after_step(run, row)
        for name in expected_values | values:
            yield Gap(step, name, _gap(expected_values.get(name), values.get(name)))


def _direction_gaps(step: int, expected: Directions, actual: Directions, smallest_size: float) -> Iterator[Gap]:
    """A gradient's gap is relative to its largest element, however small, since Adam scales small gradients up."""
    for name, tensor in (expected | actual).items():
        zeros = torch.zeros_like(tensor)  # They stand for a gradient that one of the runs does not have.
        wanted = expected.get(name, zeros)
        size = max(_largest_value(wanted), smallest_size)
        yield Gap(step, name, _gap(wanted, actual.get(name, zeros), smallest_size=size))


def _largest_value(tensor: torch.Tensor) -> float:
    return float(tensor.to_dense().abs().max()) if tensor.numel() else 0.0


def _values_after_step(run: Run, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return each weight and buffer in the model's order, and then each logged score."""
    checkpoint = read_checkpoint(run.folder / f"checkpoints/step-{row['step']:09d}.safetensors")
    scores = {name: value for name, value in row.items() if name.startswith(("train/", "val/"))}
    averages = {f"the average of {name}": value for name, value in checkpoint.get("ema", {}).items()}
    return checkpoint["model"] | averages | scores


def _gap(expected: Any, actual: Any, smallest_size: float = 1) -> float:
    """Return the largest difference between two values, relative to the first or else to `smallest_size`.

    A NaN in only one of them counts as infinite. So does any difference in what is not a number, which a module's
    extra state may hold.
    """
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if expected.keys() != actual.keys():
            return math.inf
        return _gap(list(expected.values()), [actual[key] for key in expected], smallest_size)
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(expected) != len(actual):
            return math.inf
        return max((_gap(a, b, smallest_size) for a, b in zip(expected, actual, strict=True)), default=0.0)

    try:
        a = _as_tensor(expected)
        b = _as_tensor(actual)
    except (TypeError, ValueError):
        return 0.0 if type(expected) is type(actual) and expected == actual else math.inf
    if a.shape != b.shape:
        return math.inf
    differs = (a != b) & ~(a.isnan() & b.isnan())
    gaps = (a - b).abs() / a.abs().clamp(min=smallest_size)
    return float(gaps.nan_to_num(math.inf)[differs].max()) if differs.any() else 0.0


def _as_tensor(value: Any) -> torch.Tensor:
    """metrics.jsonl stores NaN as null. complex128 holds the values of every other dtype."""
    return torch.as_tensor(math.nan if value is None else value, dtype=torch.complex128).to_dense()


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
