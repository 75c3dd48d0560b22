"""Checking a user's own recipe in a sandbox, since importing and building it runs their code."""

import os
import pickle
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anyrank.recipes import bad_input_as_usage_error
from anyrank.scripts.sandbox.outputs import folders_at
from anyrank.scripts.sandbox.plan import Permissions, Plan
from anyrank.scripts.sandbox.sandbox import REFUSED_WRITE, is_refused_write, run_in_sandbox, scratch_folder
from anyrank.trainers import Options, RunError, UsageError

if TYPE_CHECKING:
    from ..findings import Finding

ANSWER_FILE = "answer.pickle"


def find_faults_in_sandbox(
    options: Options, permissions: Permissions, *, prints_to_stderr: bool
) -> tuple[list["Finding"], list[str]]:
    """Return the findings, and the uploads that were held back. `prints_to_stderr` is for what the recipe prints."""
    outputs = folders_at(value for value in options.model_dump(mode="json").values() if isinstance(value, str))
    function = partial(_find_faults, options, list(sys.path), prints_to_stderr)
    with scratch_folder() as scratch, run_in_sandbox([function], scratch, permissions, outputs) as sandbox:
        import anyrank.trainers.locations  # noqa: F401  The answer needs torch, which can load meanwhile.

        deadline = time.monotonic() + options.timeout
        while sandbox.exit_codes() == [None]:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"The check is incomplete: the recipe took more than {options.timeout:g} s (--timeout)."
                )
            time.sleep(0.03)
        file = scratch / ANSWER_FILE
        if not file.exists():
            raise UsageError("The check is incomplete, because the recipe has ended its process.")
        answer = pickle.loads(file.read_bytes())

    if isinstance(answer, RunError):
        raise answer
    for finding in answer:
        if finding.id == "crash" and is_refused_write(sandbox.plan.protection, finding.problem):
            raise UsageError(f"The check is incomplete. {finding._replace(fix=REFUSED_WRITE)}")
    return answer, sandbox.held_back


def _find_faults(options: Options, import_paths: list[str], prints_to_stderr: bool, plan: Plan) -> None:
    from .checker import find_faults

    sys.path[:] = import_paths
    if prints_to_stderr:
        os.dup2(2, 1)
    try:
        with bad_input_as_usage_error():
            _answer(plan.scratch, find_faults(options))
    except RunError as error:
        _answer(plan.scratch, error)
    except SystemExit as error:
        _answer(plan.scratch, UsageError(f"The check is incomplete, because the recipe called sys.exit({error})."))


def _answer(scratch: Path, answer: object) -> None:
    (scratch / ANSWER_FILE).write_bytes(pickle.dumps(answer))
