"""What an operator would return, without running it. torch's meta kernels know that from the shapes of its inputs."""

import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental import _config as fx_config
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

MAP_NORESERVE = 0x4000  # Without this flag, Linux refuses a mapping that is larger than the machine's memory.

# These operators have no meta kernel.
META_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.batch_norm_backward_elemt.default: lambda _grad, x, *_: torch.empty_like(x),
    aten.batch_norm_update_stats.default: lambda x, *_: tuple(x.new_empty(x.shape[1]).float() for _ in range(2)),
    aten.masked_select.default: lambda x, mask: x.new_empty(torch.broadcast_shapes(x.shape, mask.shape).numel()),
}


class Outline(NamedTuple):
    result: Any  # With meta tensors.
    flops: int


_outlines: dict[Any, Outline | None] = {}


def outline_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline | None:
    """Return None if the shapes depend on the values. Meta kernels are slow, so each answer is remembered."""
    key = (operator, _describe(args), _describe(list(kwargs.items())))
    if key not in _outlines:
        _outlines[key] = _run_meta_kernel(operator, args, kwargs)
    return _outlines[key]


def hollow_like(outline: Tensor) -> Tensor:
    """Return a CPU tensor of any size that takes no memory, since the system gives a page only once it is written."""
    size = outline.untyped_storage().nbytes()
    if sys.platform == "linux":
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    else:
        memory = mmap.mmap(-1, size)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=outline.dtype).set_(storage, outline.storage_offset(), outline.shape, outline.stride())


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value


def _run_meta_kernel(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline | None:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    try:
        # A mask without values is taken to select everything.
        with fx_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
            result = META_KERNELS.get(operator, operator)(*args, **kwargs)
    except Exception:  # If the arguments are wrong, the real kernel will say so.
        return None
    if getattr(result, "is_sparse", False):
        return None
    count_flops = flop_registry.get(operator.overloadpacket)
    return Outline(result, count_flops(*args, **kwargs, out_val=result) if count_flops else 0)
