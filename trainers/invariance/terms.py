"""The terms that a loss or a metric returns: first one value for each sample, and then their sums.

A `Mean` becomes several terms, such as "loss/total 1 of 1" and "loss/count 1 of 1", which can be summed like any
other. `divide_means` puts them together again.

With --shards, each shard's sum has a name of its own, such as "loss of shard 3". Only one rank has that name, so an
all-reduce adds nothing but zeros to it. `add_up_shards` then adds the shards in their order.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..batching.batch import Batch, MicroBatch
from ..errors import UsageError
from .mean import Mean

Sums = dict[str, Tensor]
Summed = TypeVar("Summed", Tensor, float)

MEAN_PART = re.compile(r"(?P<term>.*)/(?P<part>total|count) (?P<number>\d+ of (?P<means>\d+))")
SHARD_SEPARATOR = " of shard "

NO_GRADIENT = "The loss has no gradient. Return the tensor itself, without .item() or .detach()."


def per_sample_terms(result: Any, keys: Tensor, *, default_name: str = "loss", keep_shapes: bool = False) -> Sums:
    """Turn what a loss or `metrics` returned into named terms, with one row for each of `keys`.

    A mean is repeated for every sample, so that a micro-batch counts by its size. A bare tensor is given
    `default_name`. Further axes are averaged, unless `keep_shapes` is set.
    """
    if not isinstance(result, Mapping):
        result = {default_name: result}

    terms: Sums = {}
    for name, value in result.items():
        if isinstance(value, Mean):
            terms |= _mean_parts(name, value, keys)
            value = value.rest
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


def _mean_parts(name: str, mean: Mean, keys: Tensor) -> Sums:
    parts = {}
    for number, fraction in enumerate(mean.fractions, start=1):
        for part, value in zip(("total", "count"), fraction, strict=True):
            values = torch.as_tensor(value, dtype=torch.float64, device=keys.device)
            if values.shape[:1] == keys.shape:
                rows = values.unsqueeze(-1).flatten(1).sum(1)
            else:
                rows = (values.sum() / len(keys)).expand(len(keys))
            parts[f"{name}/{part} {number} of {len(mean.fractions)}"] = rows
    return parts


def mean_parts_of(term: str, sums: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the names of the total and the count of each `Mean` in a term."""
    matches = [MEAN_PART.fullmatch(name) for name in sums if name.startswith(f"{term}/total ")]
    found = [match for match in matches if match]
    if len({match["means"] for match in found}) > 1:
        raise UsageError(
            f"{term!r} holds more anyrank.Means for some samples than for others, so they cannot be matched. "
            "Add every Mean in every batch. One with a count of 0 adds nothing."
        )
    return [(match[0], f"{term}/count {match['number']}") for match in found]


def divide_means(sums: Mapping[str, Summed], num_samples: int = 1) -> dict[str, Summed]:
    """Add each `Mean` to its term, once for each of the samples that `sums` were taken over."""
    divided = {name: value for name, value in sums.items() if not MEAN_PART.fullmatch(name)}
    if len(divided) == len(sums):
        return divided
    for term in divided:
        for total, count in mean_parts_of(term, sums):
            divided[term] = divided[term] + num_samples * sums[total] / nonzero(sums[count])
    return divided


def nonzero(count: Summed) -> Summed:
    """A mean over nothing is taken to be 0, so a count of 0 becomes 1."""
    return count + (count == 0)


def loss_with_totals(terms: Sums) -> Tensor:
    """Return each sample's loss, with the total of each `Mean` in place of its quotient."""
    return sum((terms[total] for total, _ in mean_parts_of("loss", terms)), start=terms["loss"])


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
            sums[name_in_shard(name, micro_batch)] = torch.zeros_like(total) if micro_batch.is_padding else total
    return sums


def name_in_shard(name: str, micro_batch: MicroBatch) -> str:
    return name if micro_batch.shard is None else f"{name}{SHARD_SEPARATOR}{micro_batch.shard}"


def add_up_shards(sums: Mapping[str, Summed]) -> dict[str, Summed]:
    """Return one sum for each term. Without --shards, that is what `sums` holds already."""
    totals: dict[str, Any] = {}
    values_by_shard: dict[str, dict[int, Summed]] = defaultdict(dict)
    for name, value in sums.items():
        term, separator, shard = name.rpartition(SHARD_SEPARATOR)
        if separator and shard.isdecimal():
            values_by_shard[term][int(shard)] = value
        else:
            totals[name] = value
    for term, values in values_by_shard.items():
        totals[term] = sum(values[shard] for shard in sorted(values))
    return totals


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
            self.losses.append(loss_with_totals(terms).detach())
