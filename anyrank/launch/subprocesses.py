"""Running a job in new processes, for a script or a notebook that wants the result back.

A forked process would inherit CUDA, OpenMP's threads and Accelerate's state, and a spawned one could not import a
notebook's classes. So the recipe is pickled by value, and travels through files in a temporary folder.
"""

import linecache
import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyrank.trainers import Options, RunError, UsageError
from anyrank.trainers.distributed import pickling

from .imports import load_libraries
from .launchers import exit_with_launcher
from .spawn import start_processes

# `job(load_payload, options, report_failure)` returns an exit status and a result. Unpickling the payload may run the
# user's code, so the job decides when that happens.
RankJob = Callable[[Callable[[], Any], Options, Callable[[str], None]], tuple[int, Any]]

RANK_PROGRAM = f"""
import pathlib, sys
try:
    from {load_libraries.__module__} import load_libraries
    load_libraries()
    from {__name__} import run_rank
    sys.exit(run_rank(pathlib.Path(sys.argv[1])))
except KeyboardInterrupt:
    sys.exit(130)
"""


def run_in_subprocesses(job: RankJob, payload: Any, options: Options, world_size: int) -> tuple[int, Any]:
    """Run `job` on each rank. Return the exit status and the result of rank 0, or raise the job's failure."""
    with tempfile.TemporaryDirectory(prefix="anyrank-") as name:
        exchange = Path(name)
        try:
            pickling.save((job, options, _notebook_sources()), exchange / "job")
            pickling.save(payload, exchange / "payload")
        except Exception as error:
            raise UsageError(
                f"The recipe cannot be sent to other processes: {error}. Pass a function that builds the recipe, "
                "and open files and connections inside it."
            ) from error

        status = start_processes(["-P", "-c", RANK_PROGRAM, name], world_size)
        if (exchange / "failure").exists() and status != 130:
            error_class = UsageError if status == UsageError.status else RunError
            raise error_class((exchange / "failure").read_text("utf-8"))
        if (exchange / "result").exists():  # The job has ended well, however the interpreters then exited.
            return pickling.load(exchange / "result")
    if status == 130:
        raise KeyboardInterrupt
    raise RunError(f"The processes ended with status {status} before they could say why. See their output.")


def run_rank(exchange: Path) -> int:
    """The main function of each new process. Returns its exit status."""

    def load_payload() -> Any:
        return pickling.load(exchange / "payload", mmap=True)

    def report_failure(message: str) -> None:
        (exchange / "failure").write_text(message, "utf-8", errors="replace")

    exit_with_launcher()
    try:
        job, options, notebook_sources = pickling.load(exchange / "job")
        linecache.cache.update(notebook_sources)
        status, result = job(load_payload, options, report_failure)
    except RunError as error:  # This was found before the ranks had joined.
        report_failure(str(error))
        return error.status
    except Exception:  # A training job reports its own failures, so this one came before or after it.
        report_failure(f"Rank {os.environ['RANK']} failed outside of training.\n{traceback.format_exc().rstrip()}")
        return RunError.status
    if os.environ["RANK"] == "0":
        pickling.save((status, result), exchange / "partial")
        (exchange / "partial").rename(exchange / "result")
    return status


def _notebook_sources() -> dict[str, Any]:
    """Return the source of a notebook's cells, for tracebacks. In `linecache`, they have no modification time."""
    return {file: entry for file, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
