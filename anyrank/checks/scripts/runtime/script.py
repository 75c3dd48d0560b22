"""Running a script or a notebook as `__main__`."""

import ast
import builtins
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from anyrank.checks.scripts.source import read_cells

from .programs import skip_command
from .recorder import recorder
from .rewriting import compile_script


def run_script(module_name: str) -> None:
    """A process that the script spawns runs the script again, under the name `__mp_main__`."""
    script = recorder.settings.script
    module = ModuleType(module_name)
    vars(module).update(__file__=str(recorder.plan.inside(script)), __builtins__=builtins)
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
        elif name in ("bash", "sh"):
            subprocess.run([name, "-c", cell], check=True)
        else:
            skip_command(f"%%{name} {line}".strip())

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
