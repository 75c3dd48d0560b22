"""State that a dataset keeps for itself, and that would make a sample depend on the process that loads it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from io import IOBase
from logging import Logger
from pathlib import Path
from types import GeneratorType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..locations import is_user_class
from ..state.scopes import (
    COLLECTIONS,
    GENERATORS,
    MAX_ITEMS_SEARCHED,
    Scope,
    find_scopes,
    get_generator_state,
    set_generator_state,
)

MAX_COPIED_BYTES = 2**20


def seedable_transforms(dataset: Any) -> list[Any]:
    """Return the dataset's objects that have MONAI's method `set_random_state`. They ignore the global generators."""
    found = {id(value): value for _, value in _held_by(dataset) if _is_seedable(value)}
    return list(found.values())


def own_generators(dataset: Any) -> dict[str, Any]:
    """Return the random generators that the dataset holds and that nothing seeds, by the path of their attribute."""
    return {path: value for path, value in _held_by(dataset) if isinstance(value, GENERATORS)}


def holds_trained_weights(dataset: Any) -> bool:
    """Whether its samples may depend on when they are loaded, as labels do that the model itself gives."""
    return any(isinstance(value, nn.Parameter) and value.requires_grad for _, value in _held_by(dataset))


@contextmanager
def preserve_own_generators(dataset: Any) -> Iterator[None]:
    """Load extra samples inside this context, so that training gets the numbers that it would have got anyway."""
    states = [(generator, get_generator_state(generator)) for generator in own_generators(dataset).values()]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


def users_scopes(dataset: Any) -> list[Scope]:
    """Return the user's own objects, closures and globals that the dataset leads to, other than a network."""
    left_out = set()

    def may_enter(value: Any) -> bool:
        is_network = isinstance(value, nn.Module) and any(each.requires_grad for each in value.parameters())
        if is_network or not is_user_class(type(value)):
            left_out.add(id(vars(value)))
        return not isinstance(value, (Logger, *GENERATORS))

    scopes = find_scopes({type(dataset).__name__: dataset}, may_enter)
    return [scope for scope in scopes if id(scope.variables) not in left_out]


def copy_of_dataset(dataset: Any) -> Any:
    """Return a deep copy that shares the large arrays, and that has None for each open file and running iterator."""
    replacements: dict[int, Any] = {}
    for _, value in _held_by(dataset):
        if isinstance(value, IOBase | GeneratorType):
            replacements[id(value)] = None
        elif isinstance(value, np.ndarray | Tensor) and value.nbytes > MAX_COPIED_BYTES:
            replacements[id(value)] = value
    return deepcopy(dataset, replacements)


def _is_seedable(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(type(value), "set_random_state", None))


def _held_by(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dataset, and whatever it holds directly or through other objects, each with its path."""

    def may_enter(value: Any) -> bool:
        is_seedable_transform = _is_seedable(value) and not hasattr(value, "__getitem__")
        return not is_seedable_transform and not isinstance(value, (Logger, *GENERATORS))

    root = type(dataset).__name__
    yield root, dataset
    for scope in find_scopes({root: dataset}, may_enter):
        variables = scope.read()
        for name, value in variables.items():
            if name == "R" and isinstance(value, GENERATORS):
                continue  # This is the generator that MONAI's `set_random_state` replaces.
            yield f"{scope.path}.{name}", value
            if isinstance(value, (dict, *COLLECTIONS)) and len(value) <= MAX_ITEMS_SEARCHED:
                items = value.values() if isinstance(value, dict) else value
                yield from ((f"{scope.path}.{name}", item) for item in items)


def reopen_inherited_files() -> None:
    """In a forked worker, give each file that is open for reading a position of its own. This needs Linux.

    Forked processes share the position, so one worker's `seek` would make another read the wrong sample.
    """
    descriptors = Path("/proc/self/fd")
    if not descriptors.is_dir():
        return
    import fcntl

    for link in list(descriptors.iterdir()):
        descriptor = int(link.name)
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            if descriptor > 2 and is_file and flags & os.O_ACCMODE != os.O_WRONLY:
                reopened = os.open(link, flags)
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(reopened)
