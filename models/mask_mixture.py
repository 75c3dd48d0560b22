"""A U-Net that predicts a few masks for each image, and how likely a rater is to draw each of them.

The idea is that of Gao et al. 2023 (arXiv 2212.07328), without their noise. The loss is a differentiable form of the
generalized energy distance. With so few masks it is computed exactly, so training draws no samples.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .probabilistic_unet import FOREGROUND_BIAS, UNetBody
from .segmentation import class_log_probabilities, full_precision

EMPTY_LOGIT = 20.0  # The empty mask's background has this lead over every other class.


class Mixture(NamedTuple):
    """For each image, some masks and their weights. The first mask is the empty one."""

    logits: Tensor  # (batch, masks, classes, height, width), where two classes share one logit.
    log_weights: Tensor  # (batch, masks)

    def mean_logits(self) -> Tensor:
        """Return the logits of each pixel's probabilities over all masks. Their argmax is a typical mask."""
        mean = self._mean(class_log_probabilities(self.logits, dim=2))
        return mean if self.logits.shape[2] > 1 else mean[:, 1:] - mean[:, :1]

    def sample(self, quantiles: Tensor) -> Tensor:
        """Return the logits of one mask for each image, given one number in [0, 1) for each."""
        chosen = (self.log_weights.exp().cumsum(1)[:, :-1] <= quantiles[:, None]).sum(1)
        return self.logits[torch.arange(len(chosen), device=chosen.device), chosen]

    def losses(self, raters: Tensor, ignore_index: int | None = None) -> tuple[Tensor, Tensor]:
        """Return each image's soft energy distance from `raters` (batch, raters, height, width), and cross-entropy."""
        log_probabilities = class_log_probabilities(self.logits, dim=2)
        labels = torch.arange(log_probabilities.shape[2], device=raters.device).view(-1, 1, 1)
        one_hot = (raters[:, :, None] == labels).to(log_probabilities.dtype)  # An ignored pixel has no class.
        cross_entropy = -(one_hot.mean(1) * self._mean(log_probabilities)).sum(1).mean((1, 2))

        masks = torch.cat([log_probabilities[:, :, 1:].exp(), one_hot[:, :, 1:]], dim=1)
        if ignore_index is not None:
            masks = masks * (raters != ignore_index).all(1)[:, None, None]
        # With weights w that are positive for the predicted masks and negative for the raters', it is -w D w.
        weights = F.pad(self.log_weights.exp(), (0, raters.shape[1]), value=-1 / raters.shape[1])
        energy = -(weights[:, :, None] * _soft_distances(masks) * weights[:, None, :]).sum((1, 2))
        return energy, cross_entropy

    def _mean(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities + self.log_weights[:, :, None, None, None]).logsumexp(1)


class MaskMixture(UNetBody):
    """Predicts so many `masks` for images of any size. An empty one is added, since a rater may see no object."""

    def __init__(self, channels: int = 1, classes: int = 2, *, width: int = 8, depth: int = 3, masks: int = 4) -> None:
        super().__init__(channels, width, depth)
        self.masks = masks
        num_logits = 1 if classes == 2 else classes
        self.head = nn.Sequential(
            nn.Conv2d(width, 2 * width, 1), nn.ReLU(), nn.Conv2d(2 * width, masks * num_logits, 1)
        )
        self.gate = nn.Sequential(nn.Linear(2 * self.widths[-1], 8 * width), nn.ReLU(), nn.Linear(8 * width, masks + 1))
        with torch.no_grad():  # Masks that start alike would stay alike, so each starts with another size.
            biases = self.head[-1].bias.view(masks, num_logits)  # type: ignore[operator]
            foreground_biases = biases if num_logits == 1 else biases[:, 1:]
            foreground_biases.copy_(FOREGROUND_BIAS + torch.linspace(-1, 1, masks)[:, None])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of one typical mask."""
        return self.mixture(images).mean_logits()

    def mixture(self, images: Tensor) -> Mixture:
        features, deepest = self.maps(images)
        logits = full_precision(self.head(features)).contiguous().unflatten(1, (self.masks, -1))
        empty = torch.full_like(logits[:, :1], -EMPTY_LOGIT)
        if logits.shape[2] > 1:
            empty[:, :, 0] = 0
        gates = self.gate(torch.cat([deepest.mean((2, 3)), deepest.amax((2, 3))], dim=1))
        return Mixture(torch.cat([empty, logits], dim=1), full_precision(gates).log_softmax(1))


def _soft_distances(masks: Tensor) -> Tensor:
    """For probabilities (batch, count, classes, height, width), return 1 - IoU of each pair: (batch, count, count).

    The union of two masks is their maximum. For masks of 0 and 1, `generalized_energy_distance` agrees.
    """
    by_class = masks.flatten(3).transpose(1, 2)
    differences = torch.cdist(by_class, by_class, p=1)
    areas = by_class.sum(3)
    unions = (areas[..., :, None] + areas[..., None, :] + differences) / 2
    num_present = unions.clamp(max=1).sum(1)
    return (differences / unions.clamp(min=1)).sum(1) / num_present.clamp(min=1)
