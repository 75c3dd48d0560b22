"""`anyrank verify`: a short run in fp64, repeated on other numbers of processes and through a stop and resume.

`lockstep.py` makes all runs take each step from the same weights, so that rounding cannot grow from step to step.
With --shards there is no rounding to allow for, and `hashes.py` compares hashes instead.
`recorder.py` writes down the weights of each step, and `compact.py` keeps all that is written small.
"""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import patch_environment

from anyrank.launch.launchers import is_launched_rank
from anyrank.launch.process_state import threads_per_process
from anyrank.recipes import RecipeSource
from anyrank.run import Run
from anyrank.trainers import Options, UsageError
from anyrank.trainers.distributed.context import uses_gpu

from .gaps import compare_values
from .hashes import compare_bits
from .short_runs import EPOCHS, count_processes, findings_of, train_briefly

SHORT_RUN = {"epochs": EPOCHS, "patience": None, "resume": False, "processes": None}
RECORD_EVERY_STEP = {"checkpoint_every": 1, "log_every": 1, "log_with": []}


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
        return _compare_runs(options, source, world_sizes, Path(folder))


def _compare_runs(options: Options, source: RecipeSource, world_sizes: Sequence[int], folder: Path) -> str | None:
    first_size, *other_sizes = world_sizes
    reference = train_briefly(options, source, None, folder / "reference", first_size)
    _print_heading(options, reference, first_size)
    shown: set[str] = set()
    _print_new_warnings([reference], shown)
    mismatches = [_replicas_mismatch(count_processes(first_size), [reference])]

    def compare(title: str, *jobs: Run) -> None:
        """The last of the `jobs` has finished the run."""
        verdict = (compare_bits if options.shards else compare_values)(reference, jobs[-1])
        mismatch = f"With {title}, {verdict.mismatch}" if verdict.mismatch else _replicas_mismatch(title, jobs)
        print(f"  {title:18} {'DIFFERS' if mismatch else 'same':8} {verdict.measure}", flush=True)
        _print_new_warnings(jobs, shown)
        mismatches.append(mismatch)
        shutil.rmtree(jobs[-1].folder)

    train = partial(train_briefly, options, source, reference.folder, folder / "other")
    for world_size in other_sizes:
        compare(count_processes(world_size), train(world_size))

    # With --shards, this run also moves to another number of processes when it resumes.
    stop_step = max(1, 2 * reference.summary["steps"] // 3)
    paused = train(world_sizes[-1] if options.shards else first_size, max_steps=stop_step)
    compare(f"a stop at step {stop_step}", paused, train(first_size, steps_done=stop_step, resume=True))
    return next(filter(None, mismatches), None)


def _print_heading(options: Options, reference: Run, world_size: int) -> None:
    summary = reference.summary
    where = f"in {reference.options['precision']} on {summary['device']}"
    if options.shards:
        print(f"{options.title}: {summary['steps']} steps of {options.shards} shard(s) {where}")
        print(f"  {count_processes(world_size):18} {'':8} {summary['weights_sha256']}", flush=True)
    else:
        print(f"{options.title}: {summary['steps']} steps {where}, against {count_processes(world_size)}")


def _print_new_warnings(runs: Sequence[Run], shown: set[str]) -> None:
    for text in findings_of(*runs):
        if text not in shown:
            shown.add(text)
            print(f"warning: {text}", flush=True)


def _replicas_mismatch(title: str, runs: Sequence[Run]) -> str | None:
    """Only the main rank's weights are written down, so no gap shows whether the other ranks have the same."""
    for text, rule in findings_of(*runs).items():
        if rule == "replicas":
            return f"With {title}, the ranks do not keep the same model. {text}"
    return None
