"""Running a script or a notebook as `__main__`."""

import ast
import builtins
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from .source import Cell, read_cells


def run_script(
    script: Path,
    own_path: Path,
    module_name: str,
    compile_cell: Callable[[Cell], CodeType],
    on_skipped: Callable[[str], None],
) -> None:
    """Run it as `__main__`, or as `__mp_main__` in a process that it has spawned.

    `own_path` becomes its `__file__`. `on_skipped` is told of each magic that is not run.
    """
    module = ModuleType(module_name)
    vars(module).update(__file__=str(own_path), __builtins__=builtins)
    if script.suffix == ".ipynb":
        shell = NotebookShell(vars(module), on_skipped)
        vars(module).update(get_ipython=lambda: shell, display=print)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module

    for cell in read_cells(script):
        exec(compile_cell(cell), vars(module))


def run_as_python_would(script: Path, arguments: Sequence[str]) -> None:
    """Run it as `python SCRIPT ARGUMENTS` would."""
    sys.argv = [str(script), *arguments]
    if not sys.flags.safe_path:
        del sys.path[0]  # This is the folder of anyrank's own command.
    sys.path.insert(0, str(script.resolve().parent))

    def compile_cell(cell: Cell) -> CodeType:
        return compile(cell.code, cell.filename, "exec", dont_inherit=True)

    def on_skipped(magic: str) -> None:
        print(f"anyrank: skipped {magic}", file=sys.stderr)

    run_script(script.absolute(), script.absolute(), "__main__", compile_cell, on_skipped)


def without_plumbing(error: BaseException) -> BaseException:
    """Take anyrank's own frames out of the error's traceback, and out of those of its causes."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        module = entry.tb_frame.f_globals.get("__name__") or ""
        is_before_script = not entries and entry.tb_frame.f_globals is not vars(sys.modules["__main__"])
        if not module.startswith("anyrank.") and not (is_before_script and module in ("__main__", "runpy")):
            entries.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(entries):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    if cause := error.__cause__ or error.__context__:
        without_plumbing(cause)
    return error.with_traceback(trimmed)


def showing_only_the_script(_type: type[BaseException], error: BaseException, _traceback: TracebackType | None) -> None:
    """This serves as `sys.excepthook`. Unlike Python's own, it can quote a notebook's lines."""
    traceback.print_exception(without_plumbing(error))


class NotebookShell:
    """Runs what IPython makes of a notebook's magics and `!` lines. Most of them do not matter to training."""

    def __init__(self, namespace: dict[str, Any], on_skipped: Callable[[str], None]) -> None:
        self.namespace = namespace
        self.on_skipped = on_skipped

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
            self.on_skipped(f"%{name} {line}")
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name == "writefile":
            *flags, path = line.split()
            with Path(path).open("a" if "-a" in flags else "w") as file:
                file.write(cell)
        elif name in ("bash", "sh"):
            subprocess.run([name, "-c", cell], check=True)
        else:
            self.on_skipped(f"%%{name} {line}".strip())

    def system(self, command: str) -> None:
        os.system(self._expand(command))

    def getoutput(self, command: str) -> list[str]:
        return subprocess.getoutput(self._expand(command)).splitlines()

    def _expand(self, command: str) -> str:
        """Put the notebook's variables in place of {name} and $name. As in IPython, a failure changes nothing."""
        from IPython.utils.text import DollarFormatter

        try:
            return DollarFormatter().vformat(command, args=[], kwargs=self.namespace)
        except Exception:
            return command
