"""`anyrank verify --shards K`: short runs in the run's own precision must have the same bits after every step."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from anyrank.commands.compare_rows import first_difference
from anyrank.commands.short_runs import checkpoint_after, count_processes, show_new_warnings, train_briefly
from anyrank.recipes import RecipeSource
from anyrank.run import Run
from anyrank.trainers import Options
from anyrank.trainers.checkpoint.weights import weights_sha256


def compare_hashes(options: Options, source: RecipeSource, world_sizes: Sequence[int], folder: Path) -> str | None:
    """Print each run's hash. Returns what to say about the first mismatch, or None."""
    first_size, *other_sizes = world_sizes
    reference = train_briefly(options, source, None, folder / "reference", first_size)
    steps = reference.summary["steps"]
    precision = reference.options["precision"]
    print(
        f"{options.title}: {steps} steps of {options.shards} shard(s) in {precision} on {reference.summary['device']}"
    )
    print(f"  {count_processes(first_size):18} {'':8} {reference.summary['weights_sha256']}", flush=True)
    shown: set[str] = set()
    show_new_warnings(reference.summary["warnings"], shown)

    mismatches = []
    train = partial(train_briefly, options, source, None, folder / "other")
    for world_size in other_sizes:
        run = train(world_size)
        mismatches.append(_compare(count_processes(world_size), reference, run))
        show_new_warnings(run.summary["warnings"], shown)
        shutil.rmtree(run.folder)

    # This run moves to another number of processes when it resumes.
    stop_step = max(1, 2 * steps // 3)
    paused = train(world_sizes[-1], max_steps=stop_step)
    run = train(first_size, resume=True)
    mismatches.append(_compare(f"a stop at step {stop_step}", reference, run))
    show_new_warnings(paused.summary["warnings"] + run.summary["warnings"], shown)
    return next(filter(None, mismatches), None)


def _compare(title: str, reference: Run, run: Run) -> str | None:
    differences = [_first_differing_tensor(reference, run), first_difference(reference.history, run.history)]
    first = min(filter(None, differences), key=lambda difference: difference[0], default=None)
    print(f"  {title:18} {'DIFFERS' if first else 'same':8} {run.summary['weights_sha256']}", flush=True)
    if first is None:
        return None
    step, name = first
    return (
        f"With {title}, the run first differs at step {step}, in {name}. Look for state that one shard leaves for "
        "the next, such as a Python counter or a generator of your own."
    )


def _first_differing_tensor(reference: Run, run: Run) -> tuple[int, str] | None:
    for step in range(1, min(reference.summary["steps"], run.summary["steps"]) + 1):
        expected = checkpoint_after(reference, step)["model"]
        actual = checkpoint_after(run, step)["model"]
        for name, value in expected.items():
            if weights_sha256({name: value}) != weights_sha256({name: actual.get(name)}):
                return step, name
    return None
