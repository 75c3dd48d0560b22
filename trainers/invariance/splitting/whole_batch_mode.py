"""Watching the code that runs on the whole batch around the split calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import UsageError
from ...locations import user_location
from .work import Work

OWN_BACKWARD = (
    "The loss calls backward() here, but did not during calibration, and each rank has only a part of that gradient. "
    "Use torch.autograd.grad."
)


class WholeBatchMode(TorchFunctionMode):
    """Counts the calls to torch, and completes the gradients that the code takes, as a gradient penalty does."""

    def __init__(self, average_over_ranks: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.average_over_ranks = average_over_ranks
        self.is_in_piece = False
        self.calls = 0
        self.work: Work | None = None  # This is set while the work is measured.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        self.calls += 1
        is_partial = self.average_over_ranks and not self.is_in_piece
        if is_partial and (function is Tensor.backward or function is torch.autograd.backward):
            raise UsageError(f"{user_location()}: {OWN_BACKWARD}")

        result = function(*args, **(kwargs or {}))
        if self.work:
            self.work.add(function, args, result)
        if self.average_over_ranks and is_partial and function is torch.autograd.grad:
            # Each rank has backpropagated its own copy of the outputs, through its own rows only.
            return tuple(None if gradient is None else self.average_over_ranks(gradient) for gradient in result)
        return result
