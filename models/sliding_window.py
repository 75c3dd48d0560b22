"""Segmenting a volume of any size with a network that takes patches of one size."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .segmentation import full_precision

SIGMA = 1 / 8  # As a share of a window's side. This is nnU-Net's choice.


def sliding_window(segment: Callable[[Tensor], Tensor], volume: Tensor, size: Sequence[int]) -> Tensor:
    """Return the logits (classes, ...) of a `volume` (channels, ...). `segment` gives those of a batch of windows.

    Windows overlap by at least a half. A network sees little around a window's border, so a Gaussian weights them.
    """
    sides = volume.shape[1:]
    missing = [max(0, window - side) for side, window in zip(sides, size, strict=True)]
    padding = [amount for total in reversed(missing) for amount in (total // 2, total - total // 2)]
    volume = F.pad(volume, padding)

    weight = _gaussian(size, like=volume)
    total_weight = torch.zeros_like(volume[0], dtype=weight.dtype)
    total = None
    for box in itertools.product(*map(_windows, volume.shape[1:], size)):
        logits = full_precision(segment(volume[None, :, *box])[0])
        if total is None:
            total = logits.new_zeros(len(logits), *volume.shape[1:])
        total[:, *box] += weight * logits
        total_weight[box] += weight
    assert total is not None
    return F.pad(total.div_(total_weight), [-amount for amount in padding])


def _windows(side: int, window: int) -> list[slice]:
    """Return evenly spaced windows along one axis. The first and the last touch its ends."""
    steps = math.ceil(2 * (side - window) / window)
    starts = [round(step * (side - window) / max(steps, 1)) for step in range(steps + 1)]
    return [slice(start, start + window) for start in starts]


def _gaussian(size: Sequence[int], like: Tensor) -> Tensor:
    weight = full_precision(like.new_ones(()))
    for side in size:
        offsets = (torch.arange(side, device=like.device, dtype=weight.dtype) + 0.5) / side - 0.5
        weight = weight[..., None] * (-(offsets / SIGMA).square() / 2).exp()
    return weight
