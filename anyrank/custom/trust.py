"""Asking before a recipe runs that came with a run's folder. Someone else may have written it."""

import hashlib
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from anyrank.trainers import UsageError

from .options import is_custom, split_recipe_name


def require_consent(model: str, folder: Path) -> None:
    """Call this before importing the recipe that `folder`'s config.yaml names, unless the user has named it too."""
    file = _file_that_came_with(model, folder)
    if file is None or _mark_of(file).exists():
        return
    question = f"{folder} names the recipe {file}, which came with that folder and can run any code."
    can_ask = sys.stdin is not None and sys.stdin.isatty() and "RANK" not in os.environ
    if can_ask:
        print(f"{question} Run it? [y/N] ", end="", file=sys.stderr, flush=True)
    if not can_ask or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        _, function = split_recipe_name(model)
        raise UsageError(
            f"{question} Read it. If you trust it, name it yourself: --model {shlex.quote(f'{file}:{function}')}, "
            "or in Python anyrank.load(folder, recipe)."
        )
    remember_consent(model, folder)


def remember_consent(model: str, folder: Path) -> None:
    """The user has named this recipe. If it lies in the run's folder, they need not be asked about it again."""
    file = _file_that_came_with(model, folder)
    if file:
        with suppress(OSError):
            _mark_of(file).parent.mkdir(parents=True, exist_ok=True)
            _mark_of(file).touch()


def _file_that_came_with(model: str, folder: Path) -> Path | None:
    """A run stores its recipe's absolute path. A relative one has been written by hand, to travel with the folder."""
    file, _ = split_recipe_name(model) if is_custom(model) else (None, "")
    if file is None or not file.is_file():
        return None
    is_inside = file.resolve().is_relative_to(folder.resolve()) or file.is_relative_to(folder.absolute())
    return file if is_inside or not Path(model).is_absolute() else None


def _mark_of(file: Path) -> Path:
    from anyrank.data.files.cache import cache_root  # This loads NumPy, which --help does without.

    digest = hashlib.sha256(os.fsencode(file.resolve()) + file.read_bytes()).hexdigest()
    return cache_root() / "trusted-recipes" / digest
