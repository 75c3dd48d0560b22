"""`noise.fill_with_torch` as one Triton kernel, where torch would launch about ten kernels for each axis."""

import math
from functools import lru_cache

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
    # A program fills a tile of rows and columns, where the columns are the last axis.
    *outer_shape, width = output.shape
    rows = math.prod(outer_shape)
    tile_width = min(triton.next_power_of_2(width), BLOCK)
    tile_height = BLOCK // tile_width
    site_salt, call_salt = map(salt_of, counters)
    with torch.cuda.device_of(output):
        fill_kernel[(triton.cdiv(rows, tile_height) * triton.cdiv(width, tile_width),)](
            output,
            keys.to(output.device).contiguous(),
            tuple(output.shape),
            output.stride(),
            rows,
            site_salt,
            call_salt,
            0 if below is None else _integer_limit(below, dtype),
            output.dim(),
            MANTISSA_BITS[dtype],
            below is not None,
            tile_height,
            tile_width,
        )


@lru_cache(maxsize=256)
def _integer_limit(probability: float, dtype: torch.dtype) -> int:
    """The noise is (integer + 0.5) / 2**bits. Triton would round a probability to float32, so integers are compared."""
    rounded = torch.tensor(probability, dtype=dtype, device="cpu").item()
    return math.ceil(rounded * 2 ** MANTISSA_BITS[dtype] - 0.5)


@triton.jit(do_not_specialize=["rows", "site_salt", "call_salt", "limit"])
def fill_kernel(  # type: ignore[no-untyped-def]
    output,
    keys,
    shape,
    strides,
    rows,
    site_salt,
    call_salt,
    limit,
    axes: tl.constexpr,
    bits: tl.constexpr,
    is_mask: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
):
    tiles_in_row = (shape[axes - 1] + tile_width - 1) // tile_width
    # Dividing is slow on a GPU. So it is done for each row and not for each value, and in 32 bits if `rows` fits.
    row = (tl.program_id(0) // tiles_in_row).to(rows.dtype) * tile_height + tl.arange(0, tile_height)
    rows_inside = rows // shape[0]  # So many rows share an index on this axis.
    sample = row // rows_inside
    offset = sample.to(tl.int64) * strides[0]
    key = tl.load(keys + sample, row < rows, 0)
    key = _mix((key ^ site_salt).to(tl.uint64)).to(tl.int64)
    key = _mix((key ^ call_salt).to(tl.uint64))
    for axis in tl.static_range(1, axes - 1):
        rows_inside = rows_inside // shape[axis]
        index = (row // rows_inside % shape[axis]).to(tl.int64)
        offset += index * strides[axis]
        key = _mix(key + (index + 1).to(tl.uint64) * GAMMA)

    column = (tl.program_id(0) % tiles_in_row).to(tl.int64) * tile_width + tl.arange(0, tile_width)
    key = _mix(key[:, None] + (column[None, :] + 1).to(tl.uint64) * GAMMA)
    integer = (key >> (64 - bits)).to(tl.int64)
    if is_mask:
        values = (integer < limit).to(tl.float32)
    else:
        values = (integer.to(output.dtype.element_ty) + 0.5) * (0.5**bits)
    is_inside = (row < rows)[:, None] & (column < shape[axes - 1])[None, :]
    places = output + offset[:, None] + column[None, :] * strides[axes - 1]
    tl.store(places, values.to(output.dtype.element_ty), is_inside)


@triton.jit
def _mix(x):  # type: ignore[no-untyped-def]
    x = (x ^ (x >> 30)) * FIRST
    x = (x ^ (x >> 27)) * SECOND
    return x ^ (x >> 31)
