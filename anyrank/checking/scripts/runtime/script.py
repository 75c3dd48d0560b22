"""Running a script or a notebook as `__main__`, and noting how it ended."""

import ast
import builtins
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from anyrank.checking.devices import module_of
from anyrank.checking.scripts.records import Ending, Failure
from anyrank.checking.scripts.source import read_cells
from anyrank.trainers.findings import SourceLocation, error_location, is_user_frame

from .loaders import validation_scores
from .programs import skip_command
from .recorder import recorder
from .rewriting import compile_script


def run_script(module_name: str) -> None:
    """A process that the script spawns runs the script again, under the name `__mp_main__`."""
    script = recorder.settings.script
    module = ModuleType(module_name)
    vars(module).update(__file__=str(script), __builtins__=builtins)
    if script.suffix == ".ipynb":
        shell = NotebookShell(vars(module))
        vars(module).update(get_ipython=lambda: shell, display=print)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module

    for cell in read_cells(script):
        exec(compile_script(cell), vars(module))


class NotebookShell:
    """Runs what IPython makes of a notebook's magics and `!` lines. Most of them do not matter to training."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace

    def run_line_magic(self, name: str, line: str) -> Any:
        if name in ("time", "timeit") and not line.startswith("-"):
            is_expression = isinstance(ast.parse(line).body[0], ast.Expr)
            return (eval if is_expression else exec)(line, self.namespace, sys._getframe(1).f_locals)
        if name == "env" and "=" in line:
            variable, _, value = line.partition("=")
            os.environ[variable.strip()] = value.strip()
        elif name == "cd":
            os.chdir(Path(line.strip("'\" ")).expanduser())
        elif name not in ("matplotlib", "load_ext", "reload_ext", "autoreload", "config"):
            skip_command(f"%{name} {line}")
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name == "writefile":
            *flags, path = line.split()
            with Path(path).open("a" if "-a" in flags else "w") as file:
                file.write(cell)
        else:
            skip_command(f"%%{name} {line}".strip())

    def system(self, command: str) -> None:
        skip_command(command)

    def getoutput(self, command: str) -> list[str]:
        skip_command(command)
        return []


@contextmanager
def recording_the_end() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        if error.code in (0, None):
            _finish()
        else:
            # mp.spawn and Hydra catch the exception, and exit while they handle it.
            _fail(error.__context__ or error)
        raise
    except BaseException as error:
        _fail(error)
        raise
    else:
        _finish()


def _finish() -> None:
    validation_scores.judge()
    recorder.end(Ending.FINISHED)


def _is_plumbing(frame: FrameType) -> bool:
    return module_of(frame).startswith(("anyrank.checking", "contextlib"))


def _fail(error: BaseException) -> None:
    # The user's frames tell the story, and the last frame tells where a library gave up.
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _is_plumbing(frame)]
    shown = [entry for entry in frames if is_user_frame(entry[0]) or entry is frames[-1]]
    details = [*traceback.StackSummary.extract(shown).format(), *traceback.format_exception_only(error)]
    location = error_location(error)
    if isinstance(error, SyntaxError) and error.filename:
        location = SourceLocation(error.filename, error.lineno or 1)
    failure = Failure(type(error).__name__, str(error), location, "".join(details), time.time())
    recorder.end(Ending.FAILED, failure)
