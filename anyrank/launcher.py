"""Training in new processes, for a script or a notebook that wants the result back.

A forked process would inherit CUDA, OpenMP's threads and Accelerate's state, and a spawned one could not import a
notebook's classes. So the recipe is pickled by value, and travels through files in a temporary folder.
"""

import json
import linecache
import os
import tempfile
import traceback
from pathlib import Path
from typing import Any

from .trainers import Options, Recipe, RunError, UsageError
from .trainers.distributed import pickling
from .trainers.distributed.launch import exit_with_launcher
from .trainers.distributed.spawn import start_processes
from .trainers.job import BuildRecipe, run_job

RANK_PROGRAM = f"""
import pathlib, sys
try:
    from {__name__} import run_rank
    sys.exit(run_rank(pathlib.Path(sys.argv[1])))
except KeyboardInterrupt:
    sys.exit(130)
"""


def train_in_subprocesses(build: BuildRecipe, options: Options, world_size: int) -> tuple[int, Path]:
    """Return the job's exit status and the run's folder, or raise the job's failure."""
    with tempfile.TemporaryDirectory(prefix="anyrank-") as name:
        exchange = Path(name)
        try:
            pickling.save((options, _notebook_sources()), exchange / "options")
            pickling.save(build, exchange / "build")
        except Exception as error:
            raise UsageError(
                f"The recipe cannot be sent to other processes: {error}. Pass a function that builds the recipe, "
                "and open files and connections inside it."
            ) from error

        status = start_processes(["-P", "-c", RANK_PROGRAM, name], world_size)
        if (exchange / "failure").exists():
            error_class = UsageError if status == UsageError.status else RunError
            raise error_class((exchange / "failure").read_text("utf-8"))
        if (exchange / "result").exists():  # The job has ended well, however the interpreters then exited.
            status, folder = json.loads((exchange / "result").read_text())
            return status, Path(folder)
    if status == 130:
        raise KeyboardInterrupt
    raise RunError(f"The processes ended with status {status} before they could say why. See their output.")


def run_rank(exchange: Path) -> int:
    """The main function of each new process. Returns its exit status."""

    def build(options: Options) -> Recipe:
        return pickling.load(exchange / "build", mmap=True)(options)

    def report_failure(message: str) -> None:
        (exchange / "failure").write_text(message, "utf-8", errors="replace")

    exit_with_launcher()
    try:
        options, notebook_sources = pickling.load(exchange / "options")
        linecache.cache.update(notebook_sources)
        result = run_job(build, options, report_failure)
    except RunError as error:  # This was found before the ranks had joined.
        report_failure(str(error))
        return error.status
    except Exception:  # The job reports its own failures, so this one came before or after it.
        report_failure(f"Rank {os.environ['RANK']} failed outside of training.\n{traceback.format_exc().rstrip()}")
        return RunError.status
    if os.environ["RANK"] == "0":
        (exchange / "result").write_text(json.dumps([result.exit_status, str(result.folder)]))
    return result.exit_status


def _notebook_sources() -> dict[str, Any]:
    """Return the source of a notebook's cells, for tracebacks. In `linecache`, they have no modification time."""
    return {file: entry for file, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
