"""Copying a tensor only when an operator is about to change it. A forward pass leaves nearly all weights alone."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CopyOnWrite(TorchDispatchMode):
    """While this mode is active, each of `aliases` keeps its values, whatever happens to the tensor that it shows.

    It sees every operator of torch, also through `.data`. It cannot see a Triton or CUDA kernel of the user's own.
    """

    supports_higher_order_operators = True

    def __init__(self, aliases: Iterable[Tensor]) -> None:
        super().__init__()
        self._by_memory: dict[int, list[Tensor]] = {}
        for alias in aliases:
            self._by_memory.setdefault(_memory_of(alias), []).append(alias)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(operator):
            for written in tree_leaves(args[position] if position < len(args) else kwargs.get(name)):
                if isinstance(written, Tensor) and written.layout == torch.strided:
                    for alias in self._by_memory.pop(_memory_of(written), []):
                        alias.data = alias.clone()
        return operator(*args, **kwargs)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [(position, argument.name) for position, argument in enumerate(arguments) if argument.is_write]
