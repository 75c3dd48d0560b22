"""Reading a script or a notebook."""

import ast
import importlib.util
import json
import linecache
import symtable
import tokenize
from pathlib import Path
from typing import NamedTuple

from anyrank.trainers import UsageError

CELL_SEPARATOR = ":cell_"  # A line of a notebook is written as train.ipynb:cell_3:7.
TIMING_MAGICS = ("%%time", "%%capture", "%%prun")  # These run their cell as usual.


class Cell(NamedTuple):
    """A piece of Python code. A script is a single cell."""

    filename: str
    code: str


def read_cells(script: Path) -> list[Cell]:
    """Return the code to run. Tracebacks and findings can quote it afterwards."""
    try:
        if script.suffix == ".ipynb":
            return _read_notebook(script)
        with tokenize.open(script) as file:
            return [Cell(str(script), file.read())]
    except (OSError, ValueError, SyntaxError, RecursionError) as error:
        raise UsageError(f"Cannot read {script}: {error}.") from error


def _read_notebook(path: Path) -> list[Cell]:
    notebook = json.loads(path.read_bytes())
    if not isinstance(notebook, dict) or "cells" not in notebook:
        raise ValueError("it is not a Jupyter notebook of version 4")

    cells = []
    for number, cell in enumerate(notebook["cells"], start=1):
        if cell.get("cell_type") == "code":
            filename = f"{path}{CELL_SEPARATOR}{number}"
            text = "".join(cell.get("source", ""))
            linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
            cells.append(Cell(filename, _translate_magics(text)))
    return cells


def _translate_magics(text: str) -> str:
    """Turn lines such as `%matplotlib inline` and `!pip install` into Python, and keep every line's number."""
    try:
        from IPython.core.inputtransformer2 import TransformerManager
    except ImportError as error:
        raise UsageError("A notebook needs IPython. Run: pip install 'anyrank[notebook]'") from error

    lines = text.splitlines(keepends=True)
    skipped = 0
    while skipped < len(lines) and (lines[skipped].isspace() or lines[skipped].startswith(TIMING_MAGICS)):
        skipped += 1
    return "\n" * skipped + TransformerManager().transform_cell("".join(lines[skipped:]))


def does_something(statement: ast.stmt) -> bool:
    """Docstrings and declarations are never run. A report lists the other statements if they have not run."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    is_future_import = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
    return not (is_constant or is_future_import or isinstance(statement, ast.Global | ast.Nonlocal | ast.Pass))


def is_script(name: str, *, has_arguments: bool) -> bool:
    """A bare FILE.py stands for FILE.py:recipe if it has such a function, unless arguments follow `--`."""
    if name.endswith(".py"):
        return has_arguments or not _defines_recipe(Path(name).expanduser())
    return name.endswith(".ipynb")


def _defines_recipe(file: Path) -> bool:
    """Whether a file has something called `recipe` at its top level. The file is not run."""
    try:
        text = file.read_bytes()
        names = symtable.symtable(importlib.util.decode_source(text), str(file), "exec").get_symbols()
    except OSError:
        return False
    except (SyntaxError, ValueError):
        return b"def recipe(" in text
    if any(name.get_name() == "recipe" and name.is_local() for name in names):
        return True
    return _imports_all_of_a_recipe_file(file, ast.parse(text))


def _imports_all_of_a_recipe_file(file: Path, tree: ast.Module) -> bool:
    """Follow `from neighbour import *`, which may bring the recipe along."""
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
            neighbour = file.parent / f"{node.module.replace('.', '/')}.py"
            if neighbour.is_file() and b"def recipe(" in neighbour.read_bytes():
                return True
    return False
