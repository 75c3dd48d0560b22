"""Running code that was written for float32 in float64, as `verify` and --precision fp64 need."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyrank.trainers.batching.nested import map_tensors


class Float64Mode(TorchFunctionMode):
    """Wherever the code asks for float32, by name or by default, it gets float64."""

    allows_spiking_kernels = True  # `run_over_time` may use its kernels under this mode.

    def __init__(self) -> None:
        super().__init__()
        self._outer_dtypes: list[torch.dtype] = []  # Activation checkpointing enters a running mode once more.

    @torch.compiler.disable  # It would put the default dtype back.
    def __enter__(self) -> Self:
        self._outer_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    @torch.compiler.disable
    def __exit__(self, *exception: Any) -> None:
        torch.set_default_dtype(self._outer_dtypes.pop())
        super().__exit__(*exception)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float:
            function = Tensor.double
        args = [_replace_dtype(value) for value in args]
        kwargs = {name: _replace_dtype(value) for name, value in (kwargs or {}).items()}
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise

        # The dtypes did not match, because one of the tensors was made in float32 before this mode began.
        args, kwargs = map_tensors(lambda tensor: tensor.to(_replace_dtype(tensor.dtype)), (args, kwargs))
        return function(*args, **kwargs)


def _replace_dtype(value: Any) -> Any:
    if value is torch.complex64:
        return torch.complex128
    return torch.float64 if value is torch.float32 else value
