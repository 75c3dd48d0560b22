"""The programs that a script starts. `nvidia-smi` tells of the pretend GPUs.

The others run only inside namespaces, where `shutdown`, `pkill` or `sbatch` reach nothing. Elsewhere, each seems to
succeed and to print nothing, unless it only answers a question, or a library has started it for itself.
"""

import os
import re
import shlex
import subprocess
import sys
from typing import Any

from anyrank.checks.pretend.devices import module_of
from anyrank.scripts.patching import wrap
from anyrank.scripts.sandbox.plan import Protection
from anyrank.trainers.locations import is_user_frame, recipe_frames

from ...pretend import nvidia_smi
from .launching import ask_for_torchrun
from .recorder import recorder

READ_ONLY_COMMAND = re.compile(r"hostname|nproc|whoami|nvidia-smi[^;&|<>`$]*(\| *(wc|grep|head|tail) [^;&|<>`$]*)*")
# Installing takes long, and whatever it installs would be thrown away.
INSTALLER = re.compile(r"\b(pip3?|conda|mamba|apt|apt-get)\b( +-\S+)* +(install|uninstall|update|upgrade)\b")


def install() -> None:
    wrap(os, "system", lambda real, command: real(_command_to_run(command)))
    wrap(subprocess.Popen, "__init__", _start_program)

    program = recorder.plan.scratch / "bin" / str(os.getpid()) / "nvidia-smi"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", nvidia_smi.__file__])} "$@"\n')
    program.chmod(0o755)
    os.environ["PATH"] = f"{program.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def skip_command(text: str) -> None:
    if text not in recorder.record.skipped_commands:
        recorder.record.skipped_commands.append(text)


def _command_to_run(command: Any) -> Any:
    """Return the script's command, or else a shell command that runs in its place."""
    is_text = isinstance(command, str | bytes | os.PathLike)
    text = os.fsdecode(command) if is_text else shlex.join(map(os.fsdecode, command))
    if text == "stty size":
        return "echo 24 80"  # Progress bars ask for the size of the terminal, and the script has none here.
    if READ_ONLY_COMMAND.fullmatch(text):
        return command
    if recorder.plan.protection is not Protection.OVERLAY or INSTALLER.search(text):
        skip_command(text)
        return "exit 0"
    if text not in recorder.record.commands:
        recorder.record.commands.append(text)
    return command


def _start_program(real: Any, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    callers = (frame for frame in recipe_frames() if not module_of(frame).startswith(("subprocess", "os", "anyrank.")))
    if is_user_frame(next(callers)):
        command = _command_to_run(args)
        if command is not args:
            args = command
            kwargs.update(executable=None, shell=True, cwd=None)
    elif isinstance(args, list) and str(recorder.plan.inside(recorder.settings.script)) in args:
        # Lightning starts its other ranks by running the script again. It can use torchrun's processes just as well.
        ask_for_torchrun(is_required=True)
        raise RuntimeError("anyrank check cannot follow a script that starts itself again")
    real(process, args, *more, **kwargs)
