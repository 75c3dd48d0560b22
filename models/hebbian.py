"""Networks whose features are learned without gradients, followed by a supervised readout."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError


class HebbianNet(nn.Module):
    """Krotov's network: a `weight` W that gets no gradient, a normalized relu(W x) ** power, and a linear readout."""

    def __init__(self, inputs: int = 784, hidden: int = 400, classes: int = 10, *, power: float = 4.5) -> None:
        super().__init__()
        self.power = power
        self.weight = nn.Parameter(torch.randn(hidden, inputs), requires_grad=False)
        self.norm = nn.BatchNorm1d(hidden, affine=False)
        self.readout = nn.Linear(hidden, classes)

    def features(self, images: Tensor) -> Tensor:
        currents = images.flatten(1) @ self.weight.T
        responses = currents.to(self.weight.dtype).relu()  # The cast restores full precision under autocast.
        # Dividing by the sample's strongest response makes the features independent of the image's brightness.
        return F.normalize(responses, p=torch.inf) ** self.power

    def forward(self, images: Tensor) -> Tensor:
        return self.readout(self.norm(self.features(images)))


class HebbianBlock(nn.Module):
    """SoftHebb's block (Journé et al. 2023): BatchNorm, `synapses`, the triangle activation, and pooling.

    The triangle activation is relu(x - x.mean(1)) ** power. For linear synapses, the input is flattened first.
    """

    def __init__(
        self, synapses: nn.Linear | nn.Conv2d, *, power: float = 1.0, pool: Literal["max", "average", "none"] = "none"
    ) -> None:
        super().__init__()
        norm_class = nn.BatchNorm1d if isinstance(synapses, nn.Linear) else nn.BatchNorm2d
        self.norm = norm_class(synapses.weight.shape[1], affine=False)
        self.synapses = synapses
        self.power = power
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.synapses, nn.Linear):
            x = x.flatten(1)
        x = self.synapses(self.norm(x))
        x = x - x.mean(1, keepdim=True)
        # Max pooling commutes with an increasing function. It comes first, so the costly power runs on a smaller map.
        if self.pool == "max":
            x = F.max_pool2d(x, kernel_size=4, stride=2, padding=1)
        x = x.relu_()
        if self.power != 1:
            x = x**self.power
        if self.pool == "average":
            x = F.avg_pool2d(x, 2)
        return x


class HebbianStack(nn.Module):
    """Any `blocks` for images of `shape`, and a linear readout of their standardized output."""

    def __init__(self, shape: Sequence[int], blocks: Sequence[nn.Module], classes: int = 10) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        num_features = output_shape(self.blocks, shape).numel()
        self.norm = nn.BatchNorm1d(num_features, affine=False)
        self.readout = nn.Linear(num_features, classes)
        nn.init.zeros_(self.readout.weight)
        self.to(memory_format=torch.channels_last)

    def features(self, images: Tensor) -> Tensor:
        return self.blocks(images.to(memory_format=torch.channels_last))

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """Return the logits. `kept` (batch, features) is a dropout mask that multiplies the readout's input."""
        return self.classify(self.features(images).flatten(1), kept)

    def classify(self, features: Tensor, kept: Tensor | None = None) -> Tensor:
        features = self.norm(features)
        if kept is not None:
            features = features * kept
        return self.readout(features)


def output_shape(blocks: nn.Sequential, shape: Sequence[int]) -> torch.Size:
    """Return the shape of the output for one image of `shape`, without the batch axis."""
    blocks.eval()  # This keeps the blank image out of BatchNorm's running statistics.
    try:
        with torch.no_grad():
            output = blocks(torch.zeros(1, *shape))
        return output.shape[1:]
    except RuntimeError as error:
        raise ModelError(f"The layers do not fit images of {tuple(shape)}: {error}") from None
    finally:
        blocks.train()
