"""`noise.fill_with_torch` as one Triton kernel, where torch would launch about ten kernels for each axis."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...batching.rng import FIRST_MULTIPLIER, GOLDEN_GAMMA, MANTISSA_BITS, SECOND_MULTIPLIER, salt_of

BLOCK = 1024
GAMMA, FIRST, SECOND = (tl.constexpr(value % 2**64) for value in (GOLDEN_GAMMA, FIRST_MULTIPLIER, SECOND_MULTIPLIER))


def fill_with_triton(
    output: Tensor, keys: Tensor, counters: tuple[int, ...], dtype: torch.dtype, below: float | None
) -> None:
    bits = MANTISSA_BITS[dtype]
    # The noise is (integer + 0.5) / 2**bits. Triton would round a probability to float32, so integers are compared.
    limit = 0 if below is None else math.ceil(torch.tensor(below, dtype=dtype, device="cpu").item() * 2**bits - 0.5)
    site_salt, call_salt = map(salt_of, counters)
    with torch.cuda.device_of(output):
        fill_kernel[(triton.cdiv(output.numel(), BLOCK),)](
            output,
            keys.to(output.device).contiguous(),
            tuple(output.shape),
            output.stride(),
            output.numel(),
            site_salt,
            call_salt,
            limit,
            output.dim(),
            bits,
            below is not None,
            BLOCK,
        )


@triton.jit(do_not_specialize=["count", "site_salt", "call_salt", "limit"])
def fill_kernel(  # type: ignore[no-untyped-def]
    output,
    keys,
    shape,
    strides,
    count,
    site_salt,
    call_salt,
    limit,
    axes: tl.constexpr,
    bits: tl.constexpr,
    is_mask: tl.constexpr,
    block: tl.constexpr,
):
    position = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    is_inside = position < count

    values_inside = count // shape[0]  # So many values share an index on this axis.
    sample = position // values_inside
    offset = sample * strides[0]
    key = tl.load(keys + sample, is_inside, 0)
    key = _mix((key ^ site_salt).to(tl.uint64)).to(tl.int64)
    key = _mix((key ^ call_salt).to(tl.uint64))
    for axis in tl.static_range(1, axes):
        values_inside = values_inside // shape[axis]
        index = position // values_inside % shape[axis]
        offset += index * strides[axis]
        key = _mix(key + (index + 1).to(tl.uint64) * GAMMA)

    integer = (key >> (64 - bits)).to(tl.int64)
    if is_mask:
        values = (integer < limit).to(tl.float32)
    else:
        values = (integer.to(output.dtype.element_ty) + 0.5) * (0.5**bits)
    tl.store(output + offset, values.to(output.dtype.element_ty), is_inside)


@triton.jit
def _mix(x):  # type: ignore[no-untyped-def]
    x = (x ^ (x >> 30)) * FIRST
    x = (x ^ (x >> 27)) * SECOND
    return x ^ (x >> 31)
