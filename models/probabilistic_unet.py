"""The Probabilistic U-Net, after Kohl et al. 2018 (arXiv 1806.05034).

A U-Net computes features once for each image. A sample of the latent z then turns them into one plausible mask.
In training, z comes from a posterior that also sees one rater's mask. Afterwards it comes from a prior that sees only
the image, and that has learned to cover the posteriors of all raters.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .segmentation import full_precision

SMALLEST_SIDE = 32  # Smaller images are padded for the encoders of z, or BatchNorm would see a single pixel.
FOREGROUND_BIAS = -3.0  # Foreground is rare, so the untrained network starts with a probability of 0.05 for it.


class Gaussian(NamedTuple):
    """A normal distribution over z for each image. Both tensors are (batch, latent)."""

    mean: Tensor
    log_var: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """Turn standard normal `noise` into a sample. This is the reparameterization trick."""
        return self.mean + (self.log_var / 2).exp() * noise

    def kl_divergence(self, other: "Gaussian") -> Tensor:
        """Return KL(self || other) for each image, in nats."""
        log_ratio = self.log_var - other.log_var
        squared_distance = (self.mean - other.mean).square() / other.log_var.exp()
        return (log_ratio.exp() + squared_distance - log_ratio - 1).sum(1) / 2


class UNetBody(nn.Module):
    """A U-Net without a head, for images of any size. `depth` is the number of times that it halves the image."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.widths = widths = [width * 2 ** min(level, 3) for level in range(depth + 1)]
        self.stem = _convolutions(channels, width)
        self.encoder = nn.ModuleList(_convolutions(narrow, wide) for narrow, wide in pairwise(widths))
        self.reduce = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in pairwise(widths))
        self.decoder = nn.ModuleList(_convolutions(narrow, narrow) for narrow in widths[:-1])

    def maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's last map, which has the images' size, and the encoder's deepest one."""
        x = self.stem(images.to(memory_format=torch.channels_last))
        skips = []
        for block in self.encoder:
            skips.append(x)
            x = block(F.max_pool2d(x, 2, ceil_mode=True))
        deepest = x
        for level in reversed(range(len(skips))):
            upsampled = F.interpolate(self.reduce[level](x), skips[level].shape[2:])
            x = self.decoder[level](upsampled + skips[level])
        return x, deepest


class ProbabilisticUNet(UNetBody):
    """Segments images into `classes`, background included. Two classes share one logit.

    `latent=0` leaves only the U-Net.
    """

    def __init__(self, channels: int = 1, classes: int = 2, *, width: int = 8, depth: int = 3, latent: int = 2) -> None:
        super().__init__(channels, width, depth)
        self.latent = latent
        self.classes = classes
        num_logits = 1 if classes == 2 else classes
        head_width = 2 * width
        self.from_features = nn.Conv2d(width, head_width, 1)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Conv2d(head_width, head_width, 1), nn.ReLU(), nn.Conv2d(head_width, num_logits, 1)
        )
        if num_logits == 1:
            nn.init.constant_(self.head[-1].bias, FOREGROUND_BIAS)  # type: ignore[arg-type]
        if latent:
            self.from_z = nn.Linear(latent, head_width, bias=False)
            self.prior = _GaussianEncoder(channels, width, latent)
            self.posterior_encoder = _GaussianEncoder(channels + classes - 1, width, latent)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of one typical mask, for which z is the prior's mean."""
        z = self.prior(images).mean if self.latent else None
        return self.decode(self.features(images), z)

    def features(self, images: Tensor) -> Tensor:
        """Run the U-Net. This is the costly part, and all masks of an image share it."""
        last_map, _ = self.maps(images)
        return self.from_features(last_map)

    def posterior(self, images: Tensor, masks: Tensor) -> Gaussian:
        """Return the distribution of z that explains one rater's `masks`, which are class indices."""
        foreground_classes = torch.arange(1, self.classes, device=masks.device).view(-1, 1, 1)
        one_hot = masks[:, None] == foreground_classes
        return self.posterior_encoder(torch.cat([images, one_hot.to(images.dtype)], dim=1))

    def decode(self, features: Tensor, z: Tensor | None) -> Tensor:
        """Return logits. The paper appends z to each pixel before a 1x1 convolution, which is the same as this sum."""
        if z is not None:
            features = features + self.from_z(z).to(features.dtype)[:, :, None, None]
        return self.head(features)


class _GaussianEncoder(nn.Module):
    """From an image of any size to a distribution of z."""

    def __init__(self, channels: int, width: int, latent: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            _convolution(channels, width, stride=2),
            _convolution(width, 2 * width, stride=2),
            _convolution(2 * width, 4 * width, stride=2),
            _convolution(4 * width, 8 * width, stride=2),
            _convolution(8 * width, 8 * width),
        )
        self.output = nn.Linear(8 * width, 2 * latent)

    def forward(self, x: Tensor) -> Gaussian:
        height, width = x.shape[2:]
        x = F.pad(x, (0, max(0, SMALLEST_SIDE - width), 0, max(0, SMALLEST_SIDE - height)))
        x = self.blocks(x.to(memory_format=torch.channels_last)).mean((2, 3))
        mean, log_var = full_precision(self.output(x)).chunk(2, dim=1)
        return Gaussian(mean, log_var)


def _convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels, eps=1e-3), nn.ReLU(inplace=True))


def _convolutions(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(*_convolution(in_channels, out_channels), *_convolution(out_channels, out_channels))
