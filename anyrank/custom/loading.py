"""From FILE.py:FUNCTION, or from a function, to its recipe."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from anyrank.trainers import Options, Recipe, UsageError
from anyrank.trainers.recipe import required_arguments, signature_of

from .options import split_recipe_name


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


def call_source(source: Any, options: Options) -> Recipe:
    """Return the recipe that `source` is, or that it returns."""
    parameters = signature_of(source) if callable(source) else {}
    if options.data is not None and "data" not in parameters:
        raise UsageError("This recipe brings its own data. To use --data, give its function a parameter `data`.")

    recipe = source
    if callable(source):
        offered = {"data": options.data, "seed": options.seed}
        kwargs = {name: value for name, value in offered.items() if name in parameters and value is not None}
        for name in required_arguments(source):
            if name not in kwargs:
                fix = "Say --data." if name == "data" else "Only `data` and `seed` are passed, so give it a default."
                raise UsageError(f"The recipe's function needs {name!r}. {fix}")
        recipe = source(**kwargs)

    if not isinstance(recipe, Recipe):
        raise UsageError(
            f"Expected a function that returns anyrank.Recipe(model=..., train=..., loss=...), "
            f"but {options.model} gives {type(recipe).__name__}."
        )
    return recipe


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
