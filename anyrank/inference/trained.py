"""A network with trained weights, as a zoo model's `predict` and `export` get it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from anyrank.data.formats.images import ValueRanges
from anyrank.data.scaling import stored_ranges
from anyrank.trainers import Options

OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Trained(Generic[OptionsT]):
    model: nn.Module
    options: OptionsT
    facts: dict[str, Any]  # What the run knew of its data, such as the "shape" of an input and the "classes".

    @property
    def value_ranges(self) -> ValueRanges:
        """How to scale images that are deeper than 8 bits: as --value-range says, or else as in training."""
        given = self.options.given_ranges() if hasattr(self.options, "given_ranges") else None
        return stored_ranges(self.facts) if given is None else given

    def as_input(self, array: np.ndarray) -> Tensor:
        """Return `array` on the model's device. If it holds floats, they get the dtype of the weights."""
        weight = next(self.model.parameters())
        tensor = torch.from_numpy(array)
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    def run_in_batches(self, function: Callable[[Any], Tensor], items: Sequence[Any]) -> list[list[float]]:
        """Call `function` on a few of the `items` at a time, and return the rows of all its results."""
        size = self.options.micro_batch_limit(training=False) or self.options.samples_at_once
        rows = []
        for start in tqdm(range(0, len(items), size), leave=False, delay=2, disable=None, unit="batch"):
            rows += function(items[start : start + size]).tolist()
        return rows
