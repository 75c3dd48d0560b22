"""The programs that a script starts are not run, since their writes could not be redirected.

Each seems to succeed and to print nothing. A few that only answer a question do run, and so do the programs that a
library starts for itself.
"""

import os
import re
import shlex
import subprocess
from typing import Any

from anyrank.checking.devices import module_of
from anyrank.trainers.findings import is_user_frame, recipe_frames

from .launching import ask_for_torchrun
from .patching import replace, wrap
from .recorder import recorder

READ_ONLY_COMMAND = re.compile(r"hostname|nproc|whoami")


def install() -> None:
    replace(os, system=skip_command)
    wrap(subprocess.Popen, "__init__", _start_program)


def _as_text(command: Any) -> str:
    is_text = isinstance(command, str | bytes | os.PathLike)
    return os.fsdecode(command) if is_text else shlex.join(map(os.fsdecode, command))


def skip_command(command: Any) -> int:
    text = _as_text(command)
    if text not in recorder.record.skipped_commands:
        recorder.record.skipped_commands.append(text)
    return 0


def _harmless_command(command: Any) -> str:
    """Return the shell command that runs in place of the script's."""
    text = _as_text(command)
    if text == "stty size":
        return "echo 24 80"  # Progress bars ask for the size of the terminal, and the script has none here.
    if READ_ONLY_COMMAND.fullmatch(text):
        return text
    skip_command(command)
    return "exit 0"


def _start_program(real: Any, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    callers = (frame for frame in recipe_frames() if not module_of(frame).startswith(("subprocess", "os", "anyrank.")))
    if is_user_frame(next(callers)):
        args = _harmless_command(args)
        kwargs.update(executable=None, shell=True, cwd=None)
    elif isinstance(args, list) and str(recorder.settings.script) in args:
        # Lightning starts its other ranks by running the script again. It can use torchrun's processes just as well.
        ask_for_torchrun(is_required=True)
        raise RuntimeError("anyrank check cannot follow a script that starts itself again")
    real(process, args, *more, **kwargs)
