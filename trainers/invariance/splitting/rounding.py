"""Telling a real difference between two results from rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# How far apart two results may be, as a share of their size, by the lowest precision that went into them.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class PrecisionWatch(TorchFunctionMode):
    """Notes the lowest precision that the code inside computes in, and which of torch's functions it calls."""

    allows_spiking_kernels = True  # `run_over_time` then runs in a trial as it will in training.

    def __init__(self) -> None:
        super().__init__()
        self.tolerance = TOLERANCES[torch.float64]
        self.functions: set[Any] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.functions.add(function)
            if isinstance(result, Tensor):
                self.tolerance = max(self.tolerance, TOLERANCES.get(result.dtype.to_real(), 0))
        return result


def is_close(expected: Tensor, actual: Tensor, tolerance: float, floor: float = 1e-3) -> bool:
    """Values that are not finite must be so in both. `floor` is added to the size, for results near zero."""
    if expected.shape != actual.shape:
        return False
    if not expected.is_floating_point() and not expected.is_complex() and expected.dtype == actual.dtype:
        return torch.equal(expected, actual)
    dtype = torch.promote_types(expected.dtype, torch.float32)
    expected = expected.to(dtype)
    actual = actual.to(expected.device, dtype)
    is_finite = expected.isfinite()
    gap = (expected - actual).where(is_finite, 0).norm()
    size = expected.where(is_finite, 0).norm()
    return bool((gap <= tolerance * (2 * size + floor)) & (is_finite == actual.isfinite()).all())
