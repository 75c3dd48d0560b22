"""Intercepting only the random operators.

A `TorchDispatchMode` sends every operator through Python, which takes about 15 microseconds each time. That would
halve the speed of a model with many small operators, and on a GPU most are small. So torch's dispatcher does the
choosing instead: the random operators get a kernel under a dispatch key that torch leaves unused, and all others fall
through that key. The kernels take effect only in a thread that has turned the key on.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from .noise import is_random
from .traced_sites import is_being_traced, note_traced_site

KEY_NAME = "TESTING_ONLY_GenericMode"  # It comes before autograd and autocast, so those still see the operator.
KEY = torch._C._dispatch_key_parse(KEY_NAME)
KEY_SET = torch._C.DispatchKeySet(KEY)

_running = threading.local()


@contextmanager
def around_random_ops(mode: Any) -> Iterator[None]:
    """Inside this context, `mode.intercept(operator, args, kwargs)` runs in place of each random operator."""
    _register_kernels()
    previous = getattr(_running, "mode", None)
    _running.mode = mode
    try:
        with torch._C._IncludeDispatchKeyGuard(KEY):
            yield
    finally:
        _running.mode = previous


def running_mode() -> Any:
    return _running.mode


def without_interception() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(KEY_SET)


@cache
def _register_kernels() -> tuple[Library, Library]:
    """The kernels stay registered for as long as the returned libraries exist."""
    other_operators = Library("_", "IMPL")
    other_operators.fallback(fallthrough_kernel, KEY_NAME)
    # Higher-order operators, such as a compiled checkpoint, are dispatched in Python and need to be told too.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(KEY)
    for higher_order_operator in torch._ops._higher_order_ops.values():
        higher_order_operator.fallthrough(KEY)

    random_operators = Library("aten", "IMPL")
    for operator in filter(is_random, _aten_operators()):
        # A composite operator, such as `dropout`, only calls others.
        if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            random_operators.impl(operator, partial(_run_in_mode, operator), KEY_NAME)
    return other_operators, random_operators


def _aten_operators() -> Iterator[Any]:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


@torch.compiler.disable
def _run_in_mode(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_interception():
        if is_being_traced():
            note_traced_site()
            return operator(*args, **kwargs)
        mode = getattr(_running, "mode", None)  # autograd's own threads inherit the key, but have no mode.
        return mode.intercept(operator, args, kwargs) if mode else operator(*args, **kwargs)
