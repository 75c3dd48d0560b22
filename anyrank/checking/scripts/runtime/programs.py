"""The programs that a script starts are not run, since their writes could not be redirected.

Each seems to succeed and to print nothing. The programs that a library starts for itself do run.
"""

import os
import shlex
import subprocess
from typing import Any

from anyrank.checking.devices import module_of
from anyrank.trainers.findings import is_user_frame, recipe_frames

from .launching import ask_for_torchrun
from .patching import replace, wrap
from .recorder import recorder


def install() -> None:
    replace(os, system=skip_command)
    wrap(subprocess.Popen, "__init__", _start_program)


def skip_command(command: Any) -> int:
    is_text = isinstance(command, str | bytes | os.PathLike)
    text = os.fsdecode(command) if is_text else shlex.join(map(os.fsdecode, command))
    if text not in recorder.record.skipped_commands:
        recorder.record.skipped_commands.append(text)
    return 0


def _start_program(real: Any, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    callers = (frame for frame in recipe_frames() if not module_of(frame).startswith(("subprocess", "os", "anyrank.")))
    if is_user_frame(next(callers)):
        skip_command(args)
        kwargs.update(executable=None, shell=True, cwd=None)
        args = "exit 0"
    elif isinstance(args, list) and str(recorder.settings.script) in args:
        # Lightning starts its other ranks by running the script again. It can use torchrun's processes just as well.
        ask_for_torchrun(is_required=True)
        raise RuntimeError("anyrank check cannot follow a script that starts itself again")
    real(process, args, *more, **kwargs)
