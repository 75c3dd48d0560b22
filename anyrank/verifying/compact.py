"""Small stand-ins for large tensors, since whole copies of every step would take a hundred times the model's size.

A `Sketch` is for comparing two tensors, and a `Rounded` is for stepping along one. A sketch makes rounding noise look
larger than it is. Gradients have such noise, so `LastDigits` measures their gaps precisely.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank.trainers.state.encoding import tensor_checksum

LARGEST_WHOLE = 4096  # A tensor with no more elements than this is kept as it is.
BLOCK = 128  # A sketch has one sum for so many elements.


def _make_factors() -> list[float]:
    """None is smaller than 1, so none shrinks a gap. No two have the same size, so two equal gaps cannot cancel."""
    generator = random.Random(0)
    factors = [generator.choice((-1, 1)) * (1 + place / BLOCK) for place in range(BLOCK)]
    generator.shuffle(factors)
    return factors


FACTORS = _make_factors()


@dataclass
class Sketch:
    """Each block of a tensor's elements is multiplied by `FACTORS` and summed in fp64.

    A gap in a single element therefore moves one sum by at least as much.
    """

    shape: torch.Size
    sums: Tensor
    largest: float  # The size of the largest element.
    gap_limits: tuple[float, float] = (0.0, math.inf)  # The gap from the reference run is known to lie between these.


@dataclass
class LastDigits:
    """Each element is rounded to a whole number of units, and only the lowest byte of that number is kept.

    Whoever has a tensor that is close enough can work out the other bytes, as one can tell the time from a minute hand
    if one knows it roughly. The checksum says whether that has worked.
    """

    digits: Tensor
    unit: float
    checksum: int

    def gap_limits(self, tensor: Tensor) -> tuple[float, float]:
        """Return the least and the most that the largest gap between `tensor` and the original can be."""
        units = _real_values(tensor) / self.unit
        if units.shape != self.digits.shape:
            return 0.0, math.inf
        own = units.round().long()
        distances = (self.digits - own).to(torch.int8)  # This wraps around, to a number from -128 to 127.
        original = own + distances
        if tensor_checksum(original) != self.checksum:
            return 127 * self.unit, math.inf
        gap = largest_value(units - original)
        return max(gap - 0.5, 0.0) * self.unit, (gap + 0.5) * self.unit


@dataclass
class Rounded:
    """`values * scale` stands for a tensor."""

    values: Tensor
    scale: float


def largest_value(tensor: Tensor | Sketch) -> float:
    if isinstance(tensor, Sketch):
        return tensor.largest
    return float(tensor.to_dense().abs().max()) if tensor.numel() else 0.0


def sketch(tensor: Tensor, *, is_relative: bool = False) -> Tensor | Sketch:
    """With `is_relative`, the gap of each element counts relative to that element's size, if that is more than 1."""
    tensor = tensor.detach()
    if tensor.numel() <= LARGEST_WHOLE:
        return tensor.clone()

    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    values = tensor.to_dense().to(dtype).flatten()
    largest = largest_value(values)
    is_finite = math.isfinite(largest)
    if is_relative and (largest > 1 or not is_finite):
        # Beyond 1, the values grow like a logarithm. That turns a relative gap into an absolute one.
        sizes = values.abs().clamp(min=1)
        values = torch.where(values.isfinite(), values / sizes * (1 + sizes.log()), values)
    if not is_finite:
        # A NaN or an infinity would hide the rest of its block. No logarithm is as large as these numbers.
        values = values.nan_to_num(nan=800, posinf=900, neginf=-900)

    blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    return Sketch(tensor.shape, blocks @ blocks.new_tensor(FACTORS), largest)


def last_digits(tensor: Tensor, unit: float) -> LastDigits | None:
    """Return None if the tensor is compared whole, or if it cannot be counted in real units."""
    if tensor.numel() <= LARGEST_WHOLE or tensor.is_complex() or not 0 < unit < math.inf:
        return None
    units = (_real_values(tensor) / unit).round().long()
    return LastDigits(units.to(torch.uint8), unit, tensor_checksum(units))


def _real_values(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to("cpu", torch.float64)


def rounded(tensor: Tensor) -> Rounded:
    """A large tensor keeps two digits of each element. With the scale, that holds for tiny gradients too."""
    tensor = tensor.detach()
    if tensor.numel() <= LARGEST_WHOLE or tensor.is_sparse or not tensor.is_floating_point():
        return Rounded(tensor.clone(), 1.0)
    largest = largest_value(tensor)
    scale = largest if 0 < largest < math.inf else 1.0
    return Rounded((tensor / scale).bfloat16(), scale)
