"""Replacing attributes of other modules, also of those that the script has yet to import.

A patch applies at once, and lasts as long as the process. To make it end sooner, write `with replace(...):`.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

_waiting_for_import: dict[str, list[Callable[[ModuleType], object]]] = {}


def replace(owner: Any, /, **replacements: Any) -> ExitStack:
    """Set attributes of a module, a class or an object, and return a context at whose end they are as before."""
    undo = ExitStack()
    for name, replacement in replacements.items():
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, replacement)
    return undo


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> ExitStack:
    """Replace a function or a method. The replacement gets the real one as its first argument."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(real, *args, **kwargs)

    return replace(owner, **{name: wrapper})


def caller_of_wrapped() -> FrameType:
    """A replacement for `wrap` calls this, to get the frame that has called the replaced function."""
    return sys._getframe(3)


def returning(value: Any) -> Callable[..., Any]:
    """Return a function that takes any arguments and returns `value`."""
    return lambda *args, **kwargs: value


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback` with the module `name` as soon as that has loaded, and before anything imports from it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if not _waiting_for_import:
        wrap(SourceFileLoader, "exec_module", _run_callback_after_import)
    _waiting_for_import.setdefault(name, []).append(callback)


def _run_callback_after_import(real: Any, loader: SourceFileLoader, module: ModuleType) -> None:
    real(loader, module)
    for callback in _waiting_for_import.get(module.__name__, []):
        callback(module)
