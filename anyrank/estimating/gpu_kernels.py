"""Making torch choose for CPU tensors the kernels that it would choose on a GPU, wherever that changes the memory."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import Library, fallthrough_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from anyrank.scripts.patching import replace, returning, wrap

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)

# What CUDA's autocast does with the operators that the CPU's leaves alone. It runs all the others in float32.
IN_HALF = {"addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot", "lstm_cell", "gru_cell"}
IN_HALF |= {"rnn_tanh_cell", "rnn_relu_cell", "convolution", "_scaled_dot_product_flash_attention"}
IN_WIDEST_TYPE = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put"}
IN_WIDEST_TYPE |= {"tensordot", "scatter_add"}
SUMMING_IN_FLOAT32 = {"sum", "cumsum", "cumprod", "linalg_vector_norm", "linalg_matrix_norm"}  # They copy nothing.


@contextmanager
def gpu_kernels() -> Iterator[None]:
    with ExitStack() as stack:
        library = Library("aten", "IMPL")
        stack.callback(library._destroy)
        with warnings.catch_warnings(action="ignore"):  # torch warns of overriding a kernel.
            for key in ("AutogradCPU", "CPU"):
                library.impl("dropout", _dropout, key)
                library.impl("scaled_dot_product_attention", _attention, key)
                library.impl("rms_norm", _rms_norm, key)
            _use_autocast_of_cuda(library)

        # These fast paths for LSTMs and for a transformer's validation do not look like a GPU's.
        stack.enter_context(replace(torch.backends.mha, get_fastpath_enabled=returning(False)))
        stack.enter_context(wrap(torch._VF, "lstm", _without_mkldnn))
        # On a GPU, an optimizer updates all parameters at once by default, and its temporaries are as large as they.
        optimizers = import_module("torch.optim.optimizer")
        stack.enter_context(replace(optimizers, _get_foreach_kernels_supported_devices=returning(["cpu"])))
        yield


def _without_mkldnn(real: Any, *args: Any) -> Any:
    with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
        return real(*args)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte for each value, where the CPU's has the type of the values."""
    if not train or p == 0 or not x.numel():
        return x
    return x * 0 if p == 1 else torch.native_dropout(x, p, train)[0]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A GPU's fused attention keeps no matrix of all pairs of tokens, even with dropout."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    has_flash = query.dtype in HALF and mask is None and query.shape[-1] == value.shape[-1] <= 256
    is_aligned = all(each.shape[-1] * each.element_size() % 16 == 0 for each in (query, value))
    has_efficient = query.dtype != torch.float64 and is_aligned and query.shape[:-2] == key.shape[:-2]
    is_dense = all(each.dim() == 4 and each.stride(-1) == 1 for each in (query, key, value))
    if not is_dense or not (has_flash or has_efficient):
        arguments = (query, key, value, mask, dropout, is_causal)
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]

    if mask is not None:
        if any(stride % 8 for stride in mask.stride()[:-1]):  # The kernel wants aligned rows, so torch pads a copy.
            mask = F.pad(mask, (0, -mask.shape[-1] % 8))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    # Flash attention keeps the same tensors as this kernel.
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, dropout, is_causal, scale=scale)[
        0
    ]


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return _FusedRMSNorm.apply(x, weight, list(range(-len(shape), 0)), eps or torch.finfo(torch.float32).eps)


class _FusedRMSNorm(torch.autograd.Function):
    """Like a GPU's kernel, this keeps only its input. Only the shapes of the gradients matter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, axes: list[int], eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt().to(x.dtype)
        return output if weight is None else output.mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, weight = ctx.saved_tensors
        return grad.clone(), None if weight is None else torch.zeros_like(weight), None, None


def _use_autocast_of_cuda(library: Library) -> None:
    """Every build of torch knows which operators CUDA's autocast looks at."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        on_cpu = has_kernel(full_name, "AutocastCPU")
        on_gpu = has_kernel(full_name, "AutocastCUDA")
        if namespace != "aten" or (on_cpu == on_gpu and packet != "grid_sampler"):
            continue
        operator = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(_autocast, operator, packet) if on_gpu else fallthrough_kernel, "AutocastCPU")


def _autocast(operator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    castable = (*HALF, torch.float32)
    dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
    is_half = name in IN_HALF or (name in IN_WIDEST_TYPE and torch.float32 not in dtypes)
    dtype = torch.get_autocast_dtype("cpu") if is_half else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in castable else tensor

    with torch._C._DisableAutocast():
        if name not in SUMMING_IN_FLOAT32:
            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        elif args[0].dtype in HALF:
            kwargs["dtype"] = kwargs.get("dtype") or dtype
        return operator(*args, **kwargs)


def _efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    _wants_logsumexp: bool,
    _dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    arguments = (query, key, value, mask, 0.0, is_causal)
    output, _ = aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=True)
    output = output.transpose(1, 2).contiguous().transpose(1, 2)  # A GPU's kernel puts the tokens before the heads.
    return output, torch.zeros(query.shape[:3]), torch.tensor(0), torch.tensor(0)


# Only a GPU has these kernels. The values of those in the backward pass are never needed.
NEVER_COMPUTED = {aten._scaled_dot_product_efficient_attention_backward.default, aten.batch_norm_backward_elemt.default}
CPU_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
}
