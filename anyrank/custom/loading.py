"""From FILE.py:FUNCTION to the function."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from anyrank.trainers import Options, UsageError
from anyrank.trainers.distributed.ranks import local_rank
from anyrank.trainers.errors import write_line

from .options import split_recipe_name


def find_recipe(options: Options) -> Any:
    """Like `find_source`. If a stored run has named the file and the user has not, say which one runs."""
    file, _ = split_recipe_name(options.model)
    if file and file.is_file() and "model" not in options.given_now and local_rank() == 0:
        write_line(f"anyrank: importing the run's recipe, {file}", sys.stderr)
    return find_source(options.model)


def find_source(model: str) -> Any:
    """Run the file that `model` names, and return its function."""
    file, name = split_recipe_name(model)
    if file is None:
        raise UsageError(
            f"The recipe {name!r} was given in Python, and has no file. Hand it to anyrank.train or "
            f"anyrank.load again, or save it and say --model FILE.py:{name}."
        )
    if not file.is_file():
        raise UsageError(f"There is no file {file}. Name your recipe as FILE.py:FUNCTION.")

    module = _run_file(file)
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if getattr(value, "__globals__", None) is vars(module)]
        raise UsageError(f"{file} has no function {name!r}. It has {', '.join(functions) or 'none at all'}.")
    return getattr(module, name)


def _run_file(file: Path) -> ModuleType:
    """Run a file as an import would, with its neighbours and its package in reach, but afresh each time."""
    root = file.parent
    name = file.stem
    while (root / "__init__.py").exists():
        name = f"{root.name}.{name}"
        root = root.parent
    for folder in {str(root), str(file.parent)} - set(sys.path):
        sys.path.insert(0, folder)
    package, _, _ = name.rpartition(".")
    if package:
        import_module(package)

    imported = sys.modules.get(name)
    if imported and not hasattr(imported, "__anyrank__"):
        if getattr(imported, "__file__", None) == str(file):
            return imported  # The program has imported the file itself, and holds its classes.
        name += "_recipe"  # Another module has this name.

    module = ModuleType(name)
    vars(module).update(__file__=str(file), __package__=package, __anyrank__=True)
    sys.modules[name] = module
    cloudpickle.register_pickle_by_value(module)  # A worker that imported the file would draw other random data.

    argv = sys.argv
    sys.argv = [str(file)]  # An argument parser at the top of the file must not read anyrank's flags.
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        sys.argv = argv
    return module
