"""Replacing functions of other modules, also of those that the script has yet to import."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

_waiting_for_import: dict[str, Callable[[ModuleType], None]] = {}


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or a method. The replacement gets the real one as its first argument."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(real, *args, **kwargs)

    setattr(owner, name, wrapper)


def replace(owner: Any, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def returning(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments and returns `value`."""
    return lambda *args, **kwargs: value


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module `name` as soon as that has loaded, and before anything imports from it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if not _waiting_for_import:
        wrap(SourceFileLoader, "exec_module", _run_callback_after_import)
    _waiting_for_import[name] = callback


def _run_callback_after_import(real: Any, loader: SourceFileLoader, module: ModuleType) -> None:
    real(loader, module)
    if module.__name__ in _waiting_for_import:
        _waiting_for_import[module.__name__](module)
