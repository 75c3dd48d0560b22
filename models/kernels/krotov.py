"""A CPU kernel for the steps of Krotov's rule after the matrix product. It touches only the rows that learn."""

import numba
import numpy as np
import torch
from torch import Tensor

from .simd import load

LANES = 16

Array = np.ndarray
kernel = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc"})


def sparse_change(
    weight: Tensor, inputs: Tensor, currents: Tensor, p: float, k: int, delta: float
) -> tuple[Tensor, Tensor]:
    """Return the raw change as a sparse tensor of rows, and each sample's distance from its winner."""
    arrays = [tensor.detach().contiguous().numpy() for tensor in (weight, inputs, currents)]
    units, rows, distances = _change(*arrays, p, k, delta)
    change = torch.sparse_coo_tensor(
        torch.from_numpy(units), torch.from_numpy(rows), weight.shape, is_coalesced=True, check_invariants=False
    )
    return change, torch.from_numpy(distances)


@kernel
def _change(
    weight: Array, inputs: Array, currents: Array, p: float, k: int, delta: float
) -> tuple[Array, Array, Array]:
    """Return the units that learn (1, n), the change of their rows (n, inputs), and each sample's distance."""
    top_units, top_currents = _topk(currents, k)
    activities = np.array([1, -delta], weight.dtype)  # These are g for the winner and for the k-th unit.
    decay = np.zeros(len(weight), weight.dtype)
    learns = np.zeros(len(weight), np.bool_)
    for sample in range(len(inputs)):
        for place, activity in zip((0, k - 1), activities):  # noqa: B905 (Numba's zip has no `strict`)
            unit = top_units[sample, place]
            decay[unit] -= activity * top_currents[sample, place]
            learns[unit] = True

    learning_units = np.flatnonzero(learns)
    row_of_unit = np.cumsum(learns) - 1
    rows = np.empty((len(learning_units), weight.shape[1]), weight.dtype)
    for row, unit in enumerate(learning_units):
        for column in range(weight.shape[1]):
            rows[row, column] = decay[unit] * weight[unit, column]

    distances = np.empty(len(inputs), weight.dtype)
    for sample in range(len(inputs)):
        winner = top_units[sample, 0]
        largest_possible = _norm(weight[winner], p) ** (p - 1) * _norm(inputs[sample], p)
        distances[sample] = 1 - top_currents[sample, 0] / max(largest_possible, 1e-30)
        for place, activity in zip((0, k - 1), activities):  # noqa: B905
            row = row_of_unit[top_units[sample, place]]
            for column in range(weight.shape[1]):
                rows[row, column] += activity * inputs[sample, column]
    return learning_units.reshape(1, -1), rows, distances


@kernel
def _norm(row: Array, p: float) -> float:
    total = row.dtype.type(0)
    if p in (2, 3):  # Without a call to pow, this loop can be vectorized.
        for column in range(len(row)):
            square = row[column] * row[column]
            third_factor = abs(row[column]) if p == 3 else row.dtype.type(1)
            total += square * third_factor
    else:
        for value in row:
            if p == int(p):  # An integer power is faster.
                total += abs(value) ** int(p)
            else:
                total += abs(value) ** p
    return total ** (1 / p)


@kernel
def _topk(currents: Array, k: int) -> tuple[Array, Array]:
    """Return each sample's k strongest units and their currents, in descending order as `torch.topk` does."""
    num_samples, num_units = currents.shape
    top_units = np.zeros((num_samples, k), np.int64)
    top_currents = np.full((num_samples, k), -np.inf, currents.dtype)
    for sample in range(num_samples):
        for start in range(0, num_units, LANES):
            # One comparison can rule out a whole vector of currents.
            if start + LANES <= num_units:
                larger_lanes = load(currents, (sample, start), LANES) > top_currents[sample, k - 1]
                if not larger_lanes:
                    continue
            for unit in range(start, min(start + LANES, num_units)):
                # As in insertion sort, the smaller entries move down by one place.
                current = currents[sample, unit]
                place = k
                while place and current > top_currents[sample, place - 1]:
                    if place < k:
                        top_units[sample, place] = top_units[sample, place - 1]
                        top_currents[sample, place] = top_currents[sample, place - 1]
                    place -= 1
                if place < k:
                    top_units[sample, place] = unit
                    top_currents[sample, place] = current
    return top_units, top_currents
