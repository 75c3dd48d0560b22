"""The dtypes of a model's tensors, and evaluation in mixed precision."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

HALF_DTYPES = (torch.float16, torch.bfloat16)


def cast_model(model: nn.Module, device: torch.device, dtype: torch.dtype, *, keep_frozen_half: bool = True) -> None:
    """Like `model.to(device, dtype)`, except that complex tensors stay complex.

    In float32, frozen half-precision weights also stay as they are, together with their module's buffers.
    BatchNorm is the exception, since its statistics are summed in float32.
    """
    kept: set[int] = set()
    if keep_frozen_half and dtype == torch.float32:
        for module in model.modules():
            is_frozen = not any(parameter.requires_grad for parameter in module.parameters(recurse=False))
            if is_frozen and not isinstance(module, _BatchNorm):
                tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
                kept.update(id(tensor) for tensor in tensors if tensor.dtype in HALF_DTYPES)

    def cast(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return tensor.to(device, dtype.to_complex())
        if tensor.is_floating_point() and id(tensor) not in kept:
            return tensor.to(device, dtype)
        return tensor.to(device)

    model._apply(cast)


def has_half_weights(model: nn.Module) -> bool:
    return any(tensor.dtype in HALF_DTYPES for tensor in (*model.parameters(), *model.buffers()))


def holds_half_weights(state_dict: Mapping[str, Any]) -> bool:
    return any(getattr(value, "dtype", None) in HALF_DTYPES for value in state_dict.values())


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 with all its bits, also after `torch.set_float32_matmul_precision("medium")`.

    torch has old switches for this and new ones, and raises if a program mixes them. So this uses the old switches
    unless the user has already set a new one.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    with ExitStack() as undo:
        with warnings.catch_warnings(action="ignore"):  # torch 2.9 advises against the old switches.
            _use_all_bits(
                [cudnn.conv, cudnn.rnn], lambda: cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32"), False, undo
            )
            _use_all_bits(
                [torch.backends.cuda.matmul, mkldnn.matmul],
                torch.get_float32_matmul_precision,
                torch.set_float32_matmul_precision,
                "highest",
                undo,
            )
        yield


def _use_all_bits(
    new_switches: list[Any], get_old: Callable[[], Any], set_old: Callable[[Any], None], exact: Any, undo: ExitStack
) -> None:
    if all(switch.fp32_precision in ("ieee", "none") for switch in new_switches):
        return
    for switch in new_switches:  # An old switch sets these too, so they are put back last.
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    try:
        undo.callback(set_old, get_old())
        set_old(exact)
    except RuntimeError:
        for switch in new_switches:
            switch.fp32_precision = "ieee"


@contextmanager
def evaluation_autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Run metrics and probes in the precision that the loss runs in. `dtype` is None without mixed precision."""
    if dtype is None:
        yield
        return
    with torch.autocast(device.type, dtype), _NumpyInFloat32():
        yield


class _NumpyInFloat32(TorchFunctionMode):
    """NumPy has no bfloat16, and metrics often hand a model's outputs to it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.__array__) and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))
