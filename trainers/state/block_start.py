"""What a block of a model has begun with, so that it can run a second time just as it ran the first.

By the time of the backward pass, a list of features has grown, a key-value cache is full, and the loss has given the
model its own weights back. So this follows all references from the block and its arguments, and notes what each holds.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging import Logger
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from .encoding import is_dense
from .saved_objects import is_small
from .scopes import (
    GENERATORS,
    MAX_ITEMS_SEARCHED,
    ClassScope,
    FunctionScope,
    ModuleScope,
    Scope,
    find_scopes,
    may_hold_state,
)
from .snapshot import copy_contents, has_contents, nested_items, put_contents

FORWARD_HOOKS = [name for name in vars(nn.Module()) if name.startswith("_forward_") and "_hooks" in name]
LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Thread)
CHANGED_ARGUMENT = "A tensor that a block was given has since been changed in place, so the block cannot run again."
CHANGED_WEIGHT = "A block's weight has since been given other `.data`, so the block cannot run again."

Copies = Mapping[int, Tensor]  # By the identity of the tensor that each stands for.


class BlockStart:
    """Buffers and small tensors are copied, and so are those whose identity is in `changing`. Weights are not."""

    def __init__(self, modules: Sequence[nn.Module], arguments: Any, changing: Collection[int]) -> None:
        layers = [layer for module in modules for layer in module.modules()]
        hooks = [each for layer in layers for each in (layer._forward_pre_hooks, layer._forward_hooks) if each]
        own_scopes = find_scopes({"modules": modules, "hooks": hooks}, may_hold_state)
        given_scopes = find_scopes({"arguments": arguments}, _may_be_rewound)
        given = [*nested_items(arguments), *_items_in(given_scopes)]
        items = {id(item): item for item in (*_items_in(own_scopes), *given)}

        copies = {key: _copy(item) for key, item in items.items() if _is_small_tensor(item) or _changes(item, changing)}
        holders = [item for item in items.values() if _is_holder(item)]
        for scope in (*own_scopes, *given_scopes):
            holders += _holders_of(scope)
            for value in scope.read().values() if isinstance(scope, ModuleScope) else ():
                if _is_buffer(value) and id(value) not in copies:
                    copies[id(value)] = _copy(value)

        self._copies = list(copies.values())
        self._saved = [(holder, _with_copies(holder, _read(holder), copies)) for holder in holders]
        self._flags = [(item, item.requires_grad) for item in items.values() if isinstance(item, nn.Parameter)]
        in_tuples = {id(each) for item in given if isinstance(item, tuple) for each in item}
        uncopied = [item for item in given if id(item) in in_tuples or id(item) not in copies]
        tensors = [item for item in uncopied if isinstance(item, Tensor) and not item.is_inference()]
        self._versions = [(tensor, tensor._version) for tensor in tensors]
        self._weights = [(each, each.detach()) for each, _ in self._flags if id(each) not in copies and is_dense(each)]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Whatever the block changes inside this context is thrown away."""
        if any(tensor._version != version for tensor, version in self._versions):
            raise RuntimeError(CHANGED_ARGUMENT)
        if any(now.data_ptr() != then.data_ptr() and not torch.equal(now, then) for now, then in self._weights):
            raise RuntimeError(CHANGED_WEIGHT)
        copies = {id(each): each.clone() for each in self._copies}  # A gradient penalty runs the block a third time.
        present = [(holder, _read(holder)) for holder, _ in self._saved]
        changed_flags = [(parameter, flag) for parameter, flag in self._flags if parameter.requires_grad != flag]
        try:
            for holder, contents in self._saved:
                _write(holder, _with_copies(holder, contents, copies))
            for parameter, flag in changed_flags:
                parameter.requires_grad_(flag)
            yield
        finally:
            for holder, contents in present:
                _write(holder, contents)
            for parameter, flag in changed_flags:
                parameter.requires_grad_(not flag)


def _may_be_rewound(value: Any) -> bool:
    """An argument may be of any library, as a key-value cache is. One that has a lock is in use by other threads."""
    if isinstance(value, Dataset | Optimizer | Logger):
        return False
    return not any(isinstance(each, LOCKS) for each in vars(value).values())


def _items_in(scopes: Iterable[Scope]) -> Iterator[Any]:
    return (item for scope in scopes for value in scope.read().values() for item in nested_items(value))


def _holders_of(scope: Scope) -> list[Any]:
    """A module's dicts are used directly, since `torch.func.functional_call` puts plain tensors among its weights."""
    module = scope.module if isinstance(scope, ModuleScope) else None
    if isinstance(scope, FunctionScope | ClassScope) or isinstance(module, torch.jit.ScriptModule):
        return [scope]
    if module is None:
        return [scope.variables]
    return [vars(module), *(vars(module)[name] for name in ("_parameters", "_buffers", "_modules", *FORWARD_HOOKS))]


def _is_holder(item: Any) -> bool:
    if isinstance(item, dict | list | set | deque):
        return len(item) <= MAX_ITEMS_SEARCHED
    return isinstance(item, GENERATORS) or (isinstance(item, np.ndarray) and is_small(item))


def _is_plain_tensor(item: Any) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, nn.Parameter) and is_dense(item)


def _is_buffer(value: Any) -> bool:
    return _is_plain_tensor(value) and not value.requires_grad


def _is_small_tensor(item: Any) -> bool:
    """A copy of one that is not contiguous has other strides, and so might be given to other kernels."""
    return _is_plain_tensor(item) and item.is_contiguous() and is_small(item)


def _changes(item: Any, changing: Collection[int]) -> bool:
    return isinstance(item, Tensor) and id(item) in changing and is_dense(item)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _read(holder: Any) -> Any:
    return holder.read() if isinstance(holder, Scope) else copy_contents(holder)


def _with_copies(holder: Any, contents: Any, copies: Copies) -> Any:
    if isinstance(holder, dict | Scope):
        if copies.keys().isdisjoint(map(id, contents.values())):
            return contents
        return {name: copies.get(id(value), value) for name, value in contents.items()}
    if isinstance(holder, list | deque):
        return [copies.get(id(value), value) for value in contents]
    return contents


def _write(holder: Any, contents: Any) -> None:
    if isinstance(holder, Scope):
        holder.restore(contents)
    elif not has_contents(holder, contents):
        put_contents(holder, contents)
