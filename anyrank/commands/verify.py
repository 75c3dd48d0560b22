"""`anyrank verify`: a short run in fp64, repeated on other numbers of processes and through a stop and resume.

`lockstep.py` makes all runs take each step from the same weights, so that rounding cannot grow from step to step.
With --shards there is no rounding to allow for, and `verify_shards.py` compares hashes instead.
"""

import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import patch_environment

from anyrank.commands.lockstep import Directions, read_directions
from anyrank.commands.short_runs import (
    EPOCHS,
    SLOW_DATA,
    checkpoint_after,
    count_processes,
    show_new_warnings,
    train_briefly,
)
from anyrank.commands.verify_shards import compare_hashes
from anyrank.recipes import RecipeSource
from anyrank.run import Run
from anyrank.trainers import Options, UsageError
from anyrank.trainers.distributed.context import uses_gpu
from anyrank.trainers.distributed.launch import is_launched_rank
from anyrank.trainers.distributed.process_state import threads_per_process
from anyrank.trainers.dry_run.diagnose import FUSED_DROPOUT

TOLERANCE = 1e-9  # It is relative to a value's size. `_gaps` says what counts as the size of a small value.
SMALLEST_GRADIENT = 1e-2  # As a share of the model's largest. A smaller gradient is measured as if it had this size.
RANKS_DIFFER = "differs between the ranks"  # The words with which a run warns that its ranks hold unequal weights.
SHORT_RUN = {"epochs": EPOCHS, "patience": None, "resume": False, "processes": None}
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
        world_sizes = world_sizes[: options.shards]
    if min(world_sizes) < 1:
        raise UsageError("--processes takes one or more positive numbers, such as 1 2 3.")
    if options.shards and max(world_sizes) > options.shards:
        raise UsageError(f"{max(world_sizes)} processes cannot share {options.shards} shard(s). Lower --processes.")

    options = options.model_copy(update=SHORT_RUN | RECORD_EVERY_STEP)
    fused_mismatch = find_fused_dropout(options, source) if gpus and not options.shards else None
    if not options.shards:
        options = options.model_copy(update={"precision": "fp64"})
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
        compare = compare_hashes if options.shards else _compare_runs
        return compare(options, source, world_sizes, Path(folder)) or fused_mismatch


def find_fused_dropout(options: Options, source: RecipeSource) -> str | None:
    """A GPU's fused attention does not run in fp64, so its dropout shows only in the run's own precision."""
    if not options.rehearse or options.precision == "fp64":
        return None
    with tempfile.TemporaryDirectory(prefix="anyrank-verify-") as folder:
        warnings = train_briefly(options, source, None, Path(folder), world_size=1, max_steps=1).summary["warnings"]
    for warning in warnings:
        if FUSED_DROPOUT in warning:
            return f"In fp64 this does not show, but in the run's own precision it does: {warning}"
    return None


def _compare_runs(options: Options, source: RecipeSource, world_sizes: Sequence[int], folder: Path) -> str | None:
    first_size, *other_sizes = world_sizes
    reference = train_briefly(options, source, None, folder / "reference", first_size)
    steps = reference.summary["steps"]
    device = reference.summary["device"]
    print(f"{options.title}: {steps} steps in fp64 on {device}, against {count_processes(first_size)}")
    shown: set[str] = set()
    show_new_warnings(reference.summary["warnings"], shown)
    mismatches = [_ranks_mismatch(count_processes(first_size), reference.summary["warnings"])]

    train = partial(train_briefly, options, source, reference.folder, folder / "other")
    for world_size in other_sizes:
        run = train(world_size)
        mismatches.append(_compare(count_processes(world_size), reference, run, run.summary["warnings"], shown))
        shutil.rmtree(run.folder)

    stop_step = max(1, 2 * steps // 3)
    paused = train(first_size, max_steps=stop_step)
    run = train(first_size, steps_done=stop_step, resume=True)
    warnings = paused.summary["warnings"] + run.summary["warnings"]
    mismatches.append(_compare(f"a stop at step {stop_step}", reference, run, warnings, shown))
    return next(filter(None, mismatches), None)


def _compare(title: str, reference: Run, run: Run, warnings: Sequence[str], shown: set[str]) -> str | None:
    """Print one line about `run`, and its new warnings. If it differs, return where it first does."""
    gaps = list(_gaps(reference, run))
    too_large = [gap for gap in gaps if gap.size > TOLERANCE]
    ranks_mismatch = _ranks_mismatch(title, warnings)
    largest = max(gaps, key=lambda gap: gap.size)
    verdict = "DIFFERS" if too_large or ranks_mismatch else "same"
    where = f" in {largest.name}" if largest.size else ""
    print(f"  {title:18} {verdict:8} largest gap {largest.size:.1e}{where}", flush=True)
    show_new_warnings(warnings, shown)
    if not too_large:
        return ranks_mismatch

    first = too_large[0]
    if any(SLOW_DATA not in warning for warning in warnings):
        cause = "The warnings above may say why."
    else:
        cause = "Look for a result that depends on other samples: `anyrank check` finds those that five samples show."
    return f"With {title}, the run first differs at step {first.step}, in {first.name}, by {first.size:.1e}. {cause}"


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
    checkpoint = checkpoint_after(run, row["step"])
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
