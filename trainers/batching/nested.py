"""The tensors in a batch, which may be any nesting of tuples, lists, dicts, dataclasses and plain objects."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from accelerate.utils import honor_type
from torch import Tensor

from ..locations import is_user_class


def map_tensors(
    function: Callable[[Tensor], Any],
    data: Any,
    on_other: Callable[[Any], Any] = lambda data: data,
    is_leaf: Callable[[Any], bool] = lambda data: False,
) -> Any:
    """Return `data` with `function` applied to each tensor, and `on_other` to each leaf that is no tensor."""

    def convert(item: Any) -> Any:
        return map_tensors(function, item, on_other, is_leaf)

    if isinstance(data, Tensor):
        return function(data)
    if is_leaf(data):
        return on_other(data)
    if isinstance(data, list | tuple):
        return honor_type(data, (convert(item) for item in data))
    if isinstance(data, Mapping):
        result: Any = copy(data) if hasattr(data, "__setitem__") else dict(data)
        for key, item in data.items():
            result[key] = convert(item)
        return result

    if is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in fields(data)]
    elif isinstance(data, SimpleNamespace) or (hasattr(data, "__dict__") and is_user_class(type(data))):
        names = list(vars(data))
    else:
        return on_other(data)
    if not any(isinstance(getattr(data, name), Tensor | list | tuple | Mapping) for name in names):
        return on_other(data)
    result = copy(data)
    for name in names:
        object.__setattr__(result, name, convert(getattr(data, name)))  # This also works on a frozen dataclass.
    return result


def tensors_in(data: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, data)
    return tensors
