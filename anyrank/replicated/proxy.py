"""An object that only rank 0 can have, such as a running program or an HDF5 file that is being written."""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map_only

from .meetings import meetings
from .once import once

HOMES_OF_HANDLES = ("subprocess", "os", "_io", "h5py", "sqlite3", "multiprocessing")


class Proxy:
    """Every rank has one. Rank 0 does to the real object whatever the script does to this, and shares the result."""

    def __init__(self, what: str, target: Any) -> None:
        vars(self).update(_what=what, _target=target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _apply(getattr, self, name)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return _apply(lambda target: target.__exit__(kind, error, traceback), self)


def on_rank_0(what: str, function: Callable[[], Any]) -> Any:
    """Like `once`, but a result that is not plain data stays on rank 0, and all ranks get a proxy of it."""
    if not meetings.is_in_step():
        return function() if meetings.is_leader else None
    results = []

    def run() -> tuple[Any, ...]:
        results.append(function())
        return (results[0],) if _is_data(results[0]) else ()

    data = once(what, run, may_draw=False)
    return data[0] if data else Proxy(what, results[0] if results else None)


def _apply(function: Callable[..., Any], proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Proxy, lambda each: each._target, (args, kwargs))
    return on_rank_0(proxy._what, partial(function, proxy._target, *args, **kwargs))


def _is_data(value: Any) -> bool:
    leaves = tree_leaves(value)
    is_handle = any(type(leaf).__module__.partition(".")[0] in HOMES_OF_HANDLES for leaf in leaves)
    return not (is_handle or isinstance(value, Iterator) or inspect.isroutine(value))


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, /, *args, **kwargs: _apply(function, proxy, *args, **kwargs)


SPECIAL_METHODS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "delitem", "contains")},
    **{"setattr": setattr, "iter": iter, "next": next, "len": len, "bool": bool, "repr": repr, "array": np.array},
    "enter": operator.methodcaller("__enter__"),
}
for _name, _function in SPECIAL_METHODS.items():
    setattr(Proxy, f"__{_name}__", _method(_function))
