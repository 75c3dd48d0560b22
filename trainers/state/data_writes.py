"""Noticing writes through `.data`. Neither autograd nor a tensor's version shows those."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

READ = Tensor.data.__get__  # type: ignore[attr-defined]
ASSIGN = Tensor.data.__set__  # type: ignore[attr-defined]


class DataWrites(TorchFunctionMode):
    """It watches the tensors whose identities are in `only`, or else all."""

    def __init__(self, only: Collection[int] | None = None) -> None:
        super().__init__()
        self._only = only
        self._assigned: set[int] = set()
        self._aliases: dict[int, list[Tensor]] = {}

    def written(self) -> set[int]:
        """Return identities. What `.data` gives has a version of its own, which begins at zero."""
        changed = {key for key, aliases in self._aliases.items() if any(each._version for each in aliases)}
        return self._assigned | changed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (READ, ASSIGN) and (self._only is None or id(args[0]) in self._only):
            if function == ASSIGN:
                self._assigned.add(id(args[0]))
                self._aliases.pop(id(args[0]), None)  # They would keep the old values in memory.
            elif not result.is_inference():
                self._aliases.setdefault(id(args[0]), []).append(result)
        return result
