"""The values that a random operator gets in place of its own. They follow from the samples' keys."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtri

from ...batching.rng import fold_in, fold_in_array, rand_by_position, salt_of, uniform_from

aten = torch.ops.aten
log = logging.getLogger(__name__)

# How to make each distribution from uniform noise `u`, given the arguments of torch's operator by name.
FROM_UNIFORM: dict[str, Callable[[Tensor, Mapping[str, Any]], Tensor]] = {
    "rand": lambda u, args: u,
    "uniform": lambda u, args: args["from"] + u * (args["to"] - args["from"]),
    "randn": lambda u, args: ndtri(u),
    "normal": lambda u, args: args["mean"] + args["std"] * ndtri(u),
    "bernoulli": lambda u, args: u < args.get("p", args["self"]),
    "native_dropout": lambda u, args: u < 1 - args["p"],
    "exponential": lambda u, args: -u.log() / args["lambd"],
    "randint": lambda u, args: (args.get("low", 0) + u * (args["high"] - args.get("low", 0))).floor(),
}

FUSED_KERNELS = re.compile("attention|_rnn")
MIN_TRITON_SIZE = 4096  # For fewer values, a kernel is not worth the moment that it takes to load.
# Numba takes most of a second to load. That pays for so many values at once, or after so many smaller draws.
MIN_NUMBA_SIZE = 2**15
MAX_DRAWS_WITHOUT_NUMBA = 4000

_small_draws = itertools.count()


class NoiseSpec(NamedTuple):
    """The keys and the layout of the noise for one call."""

    sample_keys: Tensor
    counters: tuple[int, ...]  # These are folded into each key, and tell this call from all others.
    batch_axis: int
    repeats: int  # The batch axis holds the batch so many times. In each repeat, every sample has equally many rows.
    window: tuple[int, int] | None = None  # For a part of that axis: where it starts, and the length of the whole.

    def narrowed(self, start: int, stop: int, length: int) -> "NoiseSpec":
        """Return the spec of a part of the batch axis. Without repeats, only the samples in that part are drawn."""
        if self.repeats > 1:
            return self._replace(window=(start, length))
        rows = length // len(self.sample_keys)
        first, end = start // rows, math.ceil(stop / rows)
        is_aligned = start % rows == stop % rows == 0
        window = None if is_aligned else (start - first * rows, (end - first) * rows)
        return self._replace(sample_keys=self.sample_keys[first:end], window=window)


def distribution_of(operator: Any) -> str:
    """Return "randn" for `randn_like`, "normal" for `normal_`, and so on."""
    return operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like").removesuffix("_functional")


def is_dropout_mask(operator: Any, args: Any) -> bool:
    """Whether `draw_dropout_mask` can stand in for a call. Dropout becomes one of these three operators."""
    if operator is aten.native_dropout.default:  # On a GPU.
        x, p, train = args
        return train is not False and 0 < p < 1 and x.numel() > 0
    if operator is aten.bernoulli_.float or operator is aten.bernoulli.p:  # On a CPU, and in a compiled graph.
        return len(args) == 2 and args[0].numel() > 0 and 0 <= args[1] <= 1
    return False


def draw_dropout_mask(spec: NoiseSpec, operator: Any, args: Any) -> Any:
    """Return what `overwrite` would leave of the operator's result, without the cost of running the operator."""
    x, p, *_ = args
    if operator is aten.native_dropout.default:
        mask = _fill(torch.empty_like(x, dtype=torch.bool), spec, _noise_dtype(x), below=1 - p)
        return (x * mask).div_(1 - p), mask
    mask = x if operator is aten.bernoulli_.float else torch.empty_like(x)
    return _fill(mask, spec, _noise_dtype(x), below=p)


def overwrite(result: Any, spec: NoiseSpec, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Replace the values that a random operator has returned."""
    output = result[0] if isinstance(result, tuple) else result
    dtype = _noise_dtype(output)
    uniform = _fill(output.new_empty(output.shape, dtype=dtype), spec, dtype)

    distribution = distribution_of(operator)
    named = args_by_name(operator, args, kwargs)
    values = FROM_UNIFORM[distribution](uniform, named)
    if distribution == "native_dropout":
        result[1].copy_(values)
        values = named["input"] * values / (1 - named["p"])
    output.copy_(values)
    if distribution == "rand":
        output.clamp_(max=1 - torch.finfo(output.dtype).eps / 2)  # bf16 would round up to 1.


def _noise_dtype(output: Tensor) -> torch.dtype:
    return torch.float64 if output.element_size() == 8 else torch.float32


def _fill(output: Tensor, spec: NoiseSpec, dtype: torch.dtype, below: float | None = None) -> Tensor:
    """Fill `output` with uniform noise of `dtype`, or with whether that noise is `below` a probability."""
    if spec.window:
        start, length = spec.window
        axis = spec.batch_axis
        whole = output.new_empty(*output.shape[:axis], length, *output.shape[axis + 1 :])
        _fill(whole, spec._replace(window=None), dtype, below)
        return output.copy_(whole.narrow(axis, start, output.shape[axis]))
    fill = _fastest_way_to_fill(output)
    fill(_by_sample(output, spec), spec.sample_keys, spec.counters, dtype, below)
    return output


def _by_sample(output: Tensor, spec: NoiseSpec) -> Tensor:
    """Return a view whose axes are the sample, the repeat, the row within those, and then the output's other axes."""
    shape = list(output.shape)
    strides = list(output.stride())
    samples = len(spec.sample_keys)
    rows = shape.pop(spec.batch_axis) // samples // spec.repeats
    row_stride = strides.pop(spec.batch_axis)
    sample_stride = rows * row_stride
    return output.as_strided(
        (samples, spec.repeats, rows, *shape), (sample_stride, samples * sample_stride, row_stride, *strides)
    )


def fill_with_torch(
    output: Tensor, keys: Tensor, counters: tuple[int, ...], dtype: torch.dtype, below: float | None
) -> None:
    """This defines the noise. `output` has a row for each key. The kernels give the same bits in a single pass."""
    for counter in counters:
        keys = fold_in(keys, counter)
    uniform = rand_by_position(keys.to(output.device), output.shape[1:], dtype)
    output.copy_(uniform if below is None else uniform < below)


def fill_with_numpy(
    output: Tensor, keys: Tensor, counters: tuple[int, ...], dtype: torch.dtype, below: float | None
) -> None:
    """The same steps in NumPy, whose operators take a fraction of the time on a few values."""
    hashes = keys.numpy(force=True)
    for counter in counters:
        hashes = fold_in_array(hashes ^ salt_of(counter), np.array([-1]))  # The counter -1 adds nothing to a key.
    for size in output.shape[1:]:
        hashes = fold_in_array(hashes[..., None], np.arange(size))
    uniform = uniform_from(torch.from_numpy(hashes), dtype)
    output.copy_(uniform if below is None else uniform < below)


def _fastest_way_to_fill(output: Tensor) -> Callable[..., None]:
    if type(output) is not Tensor or output.is_complex() or not output.numel():
        return fill_with_torch
    if output.is_cpu:
        if output.numel() < MIN_NUMBA_SIZE and next(_small_draws) < MAX_DRAWS_WITHOUT_NUMBA:
            return fill_with_numpy
        from .noise_numba import fill_with_numba

        return fill_with_numba
    if output.is_cuda and output.numel() >= MIN_TRITON_SIZE and _triton_works(output.device):
        from .noise_triton import fill_with_triton

        return fill_with_triton
    return fill_with_torch


@cache
def _triton_works(device: torch.device) -> bool:
    """Whether the Triton kernel gives the right bits. This is checked once, and a failure is logged."""
    keys = fold_in(0, torch.arange(3, device=device))
    expected, actual = torch.empty(2, len(keys), 1, 2, 700, device=device, dtype=torch.float32)
    fill_with_torch(expected, keys, (-1, 1), torch.float32, None)
    try:
        from .noise_triton import fill_with_triton

        fill_with_triton(actual, keys, (-1, 1), torch.float32, None)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    except Exception as error:  # Triton or its C compiler may be missing, or the GPU too old.
        log.warning("The Triton kernel for dropout failed its check, so the same masks are drawn slowly: %s", error)
        return False
    return True


def args_by_name(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    positional = dict(zip(defaults, args, strict=False))
    return {**defaults, **positional, **kwargs}


@cache
def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


@cache
def is_fused_kernel(operator: Any) -> bool:
    """Whether this is a GPU's attention or RNN kernel, or its backward pass. Those draw their dropout masks inside."""
    return hasattr(operator, "overloadpacket") and bool(FUSED_KERNELS.search(distribution_of(operator)))


def without_dropout(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    names = [argument.name for argument in operator._schema.arguments]
    args = [0.0 if name in ("dropout", "dropout_p") else value for name, value in zip(names, args, strict=False)]
    return operator(*args, **kwargs)
