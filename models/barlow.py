"""Self-supervision on two views of each volume: Barlow Twins (Zbontar et al. 2021), y-Aware (Dufumier et al. 2021).

The losses compare samples, so they must be given the whole batch.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STAGES = 4


class TwinNet(nn.Module):
    """A 3D convolutional `encoder`, whose features are the result, and a `projector`, which only the loss needs.

    Its normalization layers work on one sample at a time, so splitting a batch into micro-batches changes nothing.
    """

    def __init__(self, channels: int = 1, *, width: int = 16, projection: int = 64) -> None:
        super().__init__()
        widths = [channels] + [width * 2**stage for stage in range(STAGES)]
        stages = [_stage(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)]
        self.encoder = nn.Sequential(*stages, _Average())
        features = widths[-1]
        self.projector = nn.Sequential(
            nn.Linear(features, 2 * features),
            # The losses subtract the batch's mean, which cancels a bias here or below. Its gradient would be
            # nothing but rounding error, and Adam would magnify that.
            nn.LayerNorm(2 * features, bias=False),
            nn.ReLU(inplace=True),
            nn.Linear(2 * features, projection, bias=False),
        )
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, volumes: Tensor) -> Tensor:
        """Return the features (batch, 8 * width) of volumes (batch, channels, x, y, z) of any size."""
        return self.encoder(volumes)

    def project(self, volumes: Tensor) -> Tensor:
        return self.projector(self.encoder(volumes))


def _stage(in_channels: int, out_channels: int) -> nn.Module:
    num_groups = math.gcd(4, out_channels)
    return nn.Sequential(
        nn.Conv3d(in_channels, out_channels, 3, stride=2, padding=1, bias=False),
        nn.GroupNorm(num_groups, out_channels),
        nn.ReLU(inplace=True),
    )


class _Average(nn.Module):
    """Global average pooling, from (batch, channels, x, y, z) to (batch, channels)."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3, 4))


def cross_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return the correlations C, over the batch, between the dimensions of two views' projections (batch, dims)."""
    first = _standardize(first)
    second = _standardize(second)
    return first.T @ second / len(first)


def _standardize(projections: Tensor) -> Tensor:
    centered = projections - projections.mean(0)
    variance = projections.var(0, correction=0)
    return centered * (variance + 1e-5).rsqrt()


def barlow_terms(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the invariance term, the sum of (1 - C_ii)^2, and the redundancy term, the sum of the other C_ij^2."""
    correlation = cross_correlation(first, second)
    diagonal = correlation.diagonal()
    invariance = (1 - diagonal).square().sum()
    redundancy = correlation.square().sum() - diagonal.square().sum()
    return invariance, redundancy


def y_aware_loss(first: Tensor, second: Tensor, y: Tensor, sigma: float = 5.0, temperature: float = 0.1) -> Tensor:
    """Return the InfoNCE loss in which all other views are positives, weighted by how close their `y` is.

    The only positive of a sample whose `y` is NaN is its own other view.
    """
    views = F.normalize(torch.cat([first, second]))
    is_self = torch.eye(len(views), dtype=torch.bool, device=views.device)
    is_other_view = is_self.roll(len(first), 1)

    logits = views @ views.T / temperature
    log_probs = logits.masked_fill(is_self, -torch.inf).log_softmax(1)

    y = y.repeat(2)
    distance = (y[:, None] - y) / sigma
    weights = torch.exp(-distance.square() / 2).nan_to_num(0)
    weights = weights.masked_fill(is_other_view, 1).masked_fill(is_self, 0)
    targets = F.normalize(weights, p=1)

    log_probs = log_probs.masked_fill(is_self, 0)  # Otherwise the diagonal would give 0 * -inf, which is NaN.
    return -(targets * log_probs).sum(1).mean()


def spread(projections: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far projections lie from their mean, relative to their length, and how many directions they use.

    The first goes to 0 if they collapse to a point. The second, a participation ratio, goes to 1 for a line.
    """
    tiny = torch.finfo(projections.dtype).tiny
    centered = projections - projections.mean(0)
    covariance = centered.T @ centered
    relative_variance = covariance.trace() / projections.square().sum().clamp(min=tiny)
    relative_std = relative_variance.sqrt()
    participation_ratio = covariance.trace().square() / covariance.square().sum().clamp(min=tiny)
    return relative_std, participation_ratio
