"""A U-Net that predicts a few equally likely masks for each image, and the chance that a rater draws none.

It is a simpler relative of the mixture of experts by Gao et al. 2023 (arXiv 2212.07328). The loss is a differentiable
form of the generalized energy distance. With so few masks it is computed exactly, so training draws no samples.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .probabilistic_unet import FOREGROUND_BIAS, UNetBody
from .segmentation import class_log_probabilities, full_precision

EMPTY_LOGIT = 20.0  # The empty mask's background has this lead over every other class.
SPREAD = 2.0  # The masks' first thresholds are logits from minus this to this.


class Mixture(NamedTuple):
    """For each image, some masks and their weights. The first mask is the empty one."""

    logits: Tensor  # (batch, masks, classes, height, width), where two classes share one logit.
    log_weights: Tensor  # (batch, masks)

    def typical_logits(self) -> Tensor:
        """Return those of the empty mask if it has the majority, and otherwise those of the other masks' mean."""
        others = Mixture(self.logits[:, 1:], self.log_weights[:, 1:]).mean_log_probabilities()
        if self.logits.shape[2] == 1:
            others = others[:, 1:] - others[:, :1]
        is_empty = self.log_weights[:, 0] > math.log(0.5)
        return torch.where(is_empty.view(-1, 1, 1, 1), self.logits[:, 0], others)

    def mean_log_probabilities(self) -> Tensor:
        log_probabilities = class_log_probabilities(self.logits, dim=2)
        return (log_probabilities + self.log_weights[:, :, None, None, None]).logsumexp(1)

    def sample(self, quantiles: Tensor) -> Tensor:
        """Return the logits of one mask for each image, given one number in [0, 1) for each."""
        chosen = (self.log_weights.exp().cumsum(1)[:, :-1] <= quantiles[:, None]).sum(1)
        return self.logits[torch.arange(len(chosen), device=chosen.device), chosen]

    def losses(self, raters: Tensor, ignore_index: int | None = None) -> tuple[Tensor, Tensor]:
        """Return each image's soft energy distance from `raters` (batch, raters, height, width), and cross-entropy."""
        probabilities = class_log_probabilities(self.logits, dim=2).exp()
        labels = torch.arange(probabilities.shape[2], device=raters.device).view(-1, 1, 1)
        one_hot = (raters[:, :, None] == labels).to(probabilities.dtype)  # An ignored pixel has no class.
        cross_entropy = -(one_hot.mean(1) * self.mean_log_probabilities()).sum(1).mean((1, 2))

        masks = torch.cat([probabilities[:, :, 1:], one_hot[:, :, 1:]], dim=1)
        if ignore_index is not None:
            masks = masks * (raters != ignore_index).all(1)[:, None, None]
        # With weights w that are positive for the predicted masks and negative for the raters', it is -w D w.
        weights = F.pad(self.log_weights.exp(), (0, raters.shape[1]), value=-1 / raters.shape[1])
        energy = -(weights[:, :, None] * _soft_distances(masks) * weights[:, None, :]).sum((1, 2))
        return energy, cross_entropy


class MaskMixture(UNetBody):
    """Predicts so many `masks` for images of any size, and adds an empty one.

    Each mask's logits are a shared map plus a map of its own. They start as the shared map cut at several thresholds,
    and tend to stay nested. Masks with learned weights, or without the shared map, tend to die and stay empty.
    """

    def __init__(self, channels: int = 1, classes: int = 2, *, width: int = 8, depth: int = 3, masks: int = 6) -> None:
        super().__init__(channels, width, depth)
        self.masks = masks
        num_logits = 1 if classes == 2 else classes
        output = nn.Conv2d(2 * width, (1 + masks) * num_logits, 1)
        self.head = nn.Sequential(nn.Conv2d(width, 2 * width, 1), nn.ReLU(), output)
        self.gate = nn.Sequential(nn.Linear(2 * self.widths[-1], 8 * width), nn.ReLU(), nn.Linear(8 * width, 1))

        biases = torch.tensor([FOREGROUND_BIAS, *torch.linspace(-SPREAD, SPREAD, masks)])[:, None].repeat(1, num_logits)
        if num_logits > 1:
            biases[:, 0] = 0  # This is the background's.
        output.bias = nn.Parameter(biases.flatten())
        nn.init.zeros_(output.weight[num_logits:])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of one typical mask."""
        return self.mixture(images).typical_logits()

    def mixture(self, images: Tensor) -> Mixture:
        features, deepest = self.maps(images)
        maps = full_precision(self.head(features)).contiguous().unflatten(1, (1 + self.masks, -1))
        empty = torch.full_like(maps[:, :1], -EMPTY_LOGIT)
        if maps.shape[2] > 1:
            empty[:, :, 0] = 0
        logits = torch.cat([empty, maps[:, :1] + maps[:, 1:]], dim=1)

        empty_logit = full_precision(self.gate(torch.cat([deepest.mean((2, 3)), deepest.amax((2, 3))], dim=1)))
        log_weights = F.pad(empty_logit + math.log(self.masks), (0, self.masks)).log_softmax(1)
        return Mixture(logits, log_weights)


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
