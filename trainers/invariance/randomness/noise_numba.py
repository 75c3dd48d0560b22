"""`noise.fill_with_torch` as one loop on the CPU. It is over ten times as fast as torch's own `bernoulli_`."""

import numba
import numpy as np
import torch
from torch import Tensor

from ...batching.rng import FIRST_MULTIPLIER, GOLDEN_GAMMA, MANTISSA_BITS, SECOND_MULTIPLIER, salt_of

GAMMA, FIRST, SECOND = (np.uint64(value % 2**64) for value in (GOLDEN_GAMMA, FIRST_MULTIPLIER, SECOND_MULTIPLIER))


def fill_with_numba(
    output: Tensor, keys: Tensor, counters: tuple[int, ...], dtype: torch.dtype, below: float | None
) -> None:
    # The loop writes whole rows, and NumPy has no bfloat16.
    can_write_directly = output.stride(-1) == 1 and output.dtype == dtype
    values = output if can_write_directly else torch.empty(output.shape, dtype=dtype, device="cpu")
    _fill(
        _memory_of(values),
        np.array([values.shape, values.stride()]),
        keys.numpy(force=True),
        tuple(map(salt_of, counters)),
        MANTISSA_BITS[dtype],
        -1.0 if below is None else float(below),
    )
    if not can_write_directly:
        output.copy_(values)


def _memory_of(tensor: Tensor) -> np.ndarray:
    """Return a flat array from the tensor's first value to the end of its storage."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    return tensor.as_strided([length], [1]).numpy(force=True)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _fill(
    memory: np.ndarray, layout: np.ndarray, sample_keys: np.ndarray, salts: tuple[int, ...], bits: int, below: float
) -> None:
    """A negative `below` asks for the uniform noise itself."""
    shape = layout[0]
    strides = layout[1]
    number = memory.dtype.type
    probability = number(below)
    scale = number(0.5**bits)
    shift = np.uint64(64 - bits)
    rows_per_sample = shape[1:-1].prod()

    for sample in range(shape[0]):
        sample_key = np.uint64(sample_keys[sample])
        for salt in salts:
            sample_key = _mix(sample_key ^ np.uint64(salt))

        for row in range(rows_per_sample):
            # Fold the row's index on each axis into its key, and find where the row lies in memory.
            key = sample_key
            start = sample * strides[0]
            rows_inside = rows_per_sample
            for axis in range(1, len(shape) - 1):
                rows_inside //= shape[axis]
                index = row // rows_inside % shape[axis]
                key = _fold_in(key, index)
                start += index * strides[axis]

            values = memory[start : start + shape[-1]]
            for index in range(len(values)):
                uniform = (number(np.int64(_fold_in(key, index) >> shift)) + number(0.5)) * scale
                values[index] = uniform if below < 0 else number(uniform < probability)


@numba.njit(inline="always")
def _fold_in(key: np.uint64, index: int) -> np.uint64:
    return _mix(key + np.uint64(index + 1) * GAMMA)


@numba.njit(inline="always")
def _mix(x: np.uint64) -> np.uint64:
    x = (x ^ (x >> np.uint64(30))) * FIRST
    x = (x ^ (x >> np.uint64(27))) * SECOND
    return x ^ (x >> np.uint64(31))
