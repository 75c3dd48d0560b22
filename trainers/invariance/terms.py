"""The terms that a loss or a metric returns: first one value for each sample, and then their sums."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batching.loader import Batch, MicroBatch
from ..errors import UsageError

Sums = dict[str, Tensor]

NO_GRADIENT = "The loss has no gradient. Return the tensor itself, without .item() or .detach()."


def per_sample_terms(result: Any, keys: Tensor, *, default_name: str = "loss", keep_shapes: bool = False) -> Sums:
    """Turn what a loss or `metrics` returned into named terms, with one row for each of `keys`.

    A mean is repeated for every sample, so that a micro-batch counts by its size. A bare tensor is given
    `default_name`. Further axes are averaged, unless `keep_shapes` is set.
    """
    if not isinstance(result, Mapping):
        result = {default_name: result}

    terms = {}
    for name, value in result.items():
        if isinstance(value, int | float | np.number | np.bool_):
            value = torch.full(keys.shape, float(value), dtype=torch.float64, device=keys.device)
        _require_one_row_per_sample(name, value, len(keys))
        value = value.to(keys.device)  # A constant such as `torch.tensor(0.0)` is on the CPU.
        if value.dim() > 1 and (name == "loss" or not keep_shapes):
            dtype = value.dtype if value.is_floating_point() else torch.float64
            value = value.flatten(1).mean(1, dtype=dtype)
        if value.shape[:1] != keys.shape:
            value = value.expand(len(keys), *value.shape[1:])
        terms[name] = value

    if default_name == "loss" and "loss" not in terms:
        raise UsageError(f'The loss returned {", ".join(terms)}, but must return a dict with the key "loss".')
    return terms


def _require_one_row_per_sample(name: str, value: object, batch_size: int) -> None:
    if not isinstance(value, Tensor):
        found = f"is {type(value).__name__}"
    elif value.dim() and len(value) not in (1, batch_size):
        found = f"has the shape {list(value.shape)}"
    else:
        return
    raise UsageError(
        f"{name!r} {found} for a batch of {batch_size}. A loss and metrics must return one value for each "
        "sample, or their mean, or a dict of such."
    )


def sum_terms(terms: Sums, micro_batch: MicroBatch) -> Sums:
    """Sum each term over the samples. A term whose name begins with an underscore is not logged, and is left out."""
    sums = {}
    for name, values in terms.items():
        if not name.startswith("_"):
            total = values.detach().sum(0, dtype=torch.float64)
            sums[name] = torch.zeros_like(total) if micro_batch.is_padding else total
    return sums


def add_to(totals: Sums, sums: Mapping[str, Tensor]) -> None:
    for name, value in sums.items():
        totals[name] = totals[name] + value if name in totals else value


class StepOutputs:
    """What this rank has computed for one global batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.sums: Sums = {}
        self.losses: list[Tensor] = []  # Each sample's loss, by micro-batch, to name the samples behind a NaN.

    def add(self, terms: Sums, micro_batch: MicroBatch) -> None:
        add_to(self.sums, sum_terms(terms, micro_batch))
        if "loss" in terms:
            self.losses.append(terms["loss"].detach())
