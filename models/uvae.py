"""A U-Net with a variational latent, after Selvan et al. 2020 (arXiv 2005.10052).

Layers carry the names that they have in the published weights.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError
from .segmentation import dice, full_precision, predicted_classes, segmentation_loss

__all__ = ["UVAE", "Segmentation", "dice", "kl_divergence", "predicted_classes", "segmentation_loss"]

POOLING = (4, 4, 2, 2)  # By how much each level of the U-Net shrinks its input.
UNET_STRIDE = math.prod(POOLING)
LATENT_STRIDE = 16


class Segmentation(NamedTuple):
    """Logits and the posterior over z, which has no columns in the U-Net-only variant."""

    logits: Tensor
    mean: Tensor
    log_var: Tensor


class UVAE(nn.Module):
    """Segments images of one `size` into `classes`, background included. Two classes share one logit.

    `latent=0` is the U-Net-only variant. With a `depth` below 4, the U-Net has fewer levels and sees only a part of the
    image around each pixel, while z still comes from all of it.

    `published=True` restores what the published network does
    differently: a softplus that keeps sigma above 1, two one-channel ReLUs that can die, no padding, and
    torch's defaults for initial weights and BatchNorm.
    """

    def __init__(
        self,
        size: tuple[int, int] = (128, 128),
        channels: int = 1,
        classes: int = 2,
        *,
        width: int = 8,
        latent: int = 8,
        depth: int = 4,
        published: bool = False,
    ) -> None:
        super().__init__()
        if published and any(side % UNET_STRIDE for side in size):
            raise ModelError(
                f"The published network needs sides that are multiples of {UNET_STRIDE}, not "
                f"{size[0]}x{size[1]}. Choose such a size, or the default network, which takes any."
            )
        if not 1 <= depth <= len(POOLING):
            raise ModelError(f"The depth must be between 1 and {len(POOLING)}, not {depth}.")
        self.size = tuple(size)
        self.levels = range(2, depth + 2)  # The published weights number the blocks from 2.
        self.latent = latent
        self.published = published
        # Images are padded on the right and at the bottom, up to a multiple of the stride.
        extra_rows = -size[0] % UNET_STRIDE
        extra_columns = -size[1] % UNET_STRIDE
        self.padding = (0, extra_columns, 0, extra_rows)
        area = (size[0] + extra_rows) * (size[1] + extra_columns)
        n = width

        # The U-Net's encoder.
        self.uEnc11 = _conv(channels, n)
        self.uEnc12 = _conv(n, n)
        level_widths = [n * 2**level for level in range(depth + 1)]  # The first is that of the two layers above.
        for index, level in enumerate(self.levels):
            pool = nn.AvgPool2d(POOLING[index])
            self.add_module(f"uEnc{level}", _Block(level_widths[index], level_widths[index + 1], pool))

        if area == math.prod(POOLING[:depth]) ** 2:
            self.uEnc5.bn = OnePixelBatchNorm(level_widths[-2])  # type: ignore[union-attr]

        if latent:
            # The variational encoder, from an image to the posterior over z.
            self.enc11 = _conv(channels, n)
            self.enc12 = _conv(n, n)
            self.enc2 = _Block(n, 2 * n, nn.AvgPool2d(2))
            self.enc3 = _Block(2 * n, 4 * n, nn.AvgPool2d(2))
            self.enc4 = _Block(4 * n, 8 * n, nn.AvgPool2d(2))
            self.enc5 = _Block(8 * n, 16 * n, nn.AvgPool2d(2))
            self.bot11 = nn.Conv1d(16 * n, 1, 1)
            self.bot12 = nn.Conv1d(area // LATENT_STRIDE**2, 2 * latent, 1)
            # These layers turn z into a map of the same shape as the U-Net's deepest one.
            self.bot21 = nn.Conv1d(latent, area // math.prod(POOLING[:depth]) ** 2, 1)
            self.bot22 = nn.Conv1d(1, n, 1)
            self.bot23 = nn.Conv1d(n, 4 * n, 1)
            self.bot24 = nn.Conv1d(4 * n, level_widths[-1], 1)
            self.bottleneck = nn.ReLU() if published else nn.Identity()

        # The decoder. A block takes a level's map together with that of the block before it, or with z's map.
        for index, level in reversed(list(enumerate(self.levels))):
            is_alone = index == depth - 1 and not latent
            in_channels = level_widths[index + 1] * (1 if is_alone else 2)
            block_class = _FoldedBlock if POOLING[index] == 4 and not published else _Block
            upsample = nn.Upsample(scale_factor=POOLING[index])
            self.add_module(f"dec{level}", block_class(in_channels, level_widths[index], upsample))
        num_logits = 1 if classes == 2 else classes
        self.dec11 = _conv(2 * n, n)
        self.dec12 = _conv(n, num_logits)

        if not published:
            self._init_for_stable_training()
        self.to(memory_format=torch.channels_last)

    def _init_for_stable_training(self) -> None:
        # This extra key makes loading the published network's weights fail, since they would give other results here.
        self.register_buffer("revision", torch.tensor(1))
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Conv1d) and name not in ("dec12", "bot12"):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")  # With torch's default, signals fade.
            elif isinstance(layer, nn.BatchNorm2d):
                # The deepest maps may hold only a few values for each channel. With the usual 1e-5, rounding
                # errors are then magnified 300 times in each such layer, and training turns chaotic.
                layer.eps = 1e-2

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Segmentation:
        """Segment `images`. With standard normal `noise` (batch, latent) z is sampled, else it is the mean."""
        if images.shape[-2:] != self.size:
            raise ModelError(f"This network takes images of size {self.size}, not {tuple(images.shape[-2:])}.")
        images = F.pad(images, self.padding).to(memory_format=torch.channels_last)

        x = self.uEnc11(images).relu_()
        x = self.uEnc12(x).relu_()
        skips = []
        for level in self.levels:
            skips.append(x)
            x = self.get_submodule(f"uEnc{level}")(x)

        if self.latent:
            mean, log_var = self._posterior(images)
            z = mean
            if noise is not None:  # This is the reparameterization trick.
                std = (log_var / 2).exp()
                z = mean + std * noise
            latent_map = self._spread(z).view(x.shape)
            x = _concat(latent_map, x)
        else:
            mean = images.new_zeros(len(images), 0)
            log_var = mean

        for level in reversed(self.levels):
            x = self.get_submodule(f"dec{level}")(x)
            if level > 2:
                x = _concat(x, skips.pop())
        x = _conv_of_concat(self.dec11, x, skips.pop()).relu_()
        logits = self.dec12(x)
        height, width = self.size
        return Segmentation(logits[..., :height, :width], mean, log_var)

    def _posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of z, each (batch, latent)."""
        x = self.enc11(images).relu_()
        x = self.enc12(x).relu_()
        for block in (self.enc2, self.enc3, self.enc4, self.enc5):
            x = block(x)
        x = self.bottleneck(self.bot11(x.flatten(2)))  # The shape is (batch, 1, positions).
        x = self.bot12(x.mT)  # The shape is (batch, 2 * latent, 1).
        mean, log_var = full_precision(x).squeeze(2).chunk(2, dim=1)
        if self.published:
            log_var = F.softplus(log_var)
        return mean, log_var

    def _spread(self, z: Tensor) -> Tensor:
        """Spread z over the positions of the U-Net's deepest map."""
        x = self.bottleneck(self.bot21(z.unsqueeze(2)))  # The shape is (batch, positions, 1).
        x = self.bot22(x.mT).relu()
        x = self.bot23(x).relu()
        return self.bot24(x).relu()


class _Block(nn.Module):
    """Pooling or upsampling, then BatchNorm and two convolutions."""

    def __init__(self, in_channels: int, out_channels: int, rescale: nn.Module) -> None:
        super().__init__()
        self.rescale = rescale
        self.bn = nn.BatchNorm2d(in_channels)
        self.enc1 = _conv(in_channels, out_channels)
        self.enc2 = _conv(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.rescale(x))
        x = self.enc1(x).relu_()
        return self.enc2(x).relu_()


class OnePixelBatchNorm(nn.BatchNorm2d):
    """BatchNorm for a map of one pixel, which may leave it a single value for each channel. torch refuses that.

    Set `has_batches` to False if no batch will have more than one sample. It then always acts as in eval mode.
    """

    has_batches = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_batches:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        try:
            return super().forward(x)  # If it is synchronized, other processes may add their samples.
        except ValueError:
            if len(x) > 1:
                raise
            # A single value is its own mean, so only the bias is left.
            return 0 * x * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class _FoldedBlock(_Block):
    """An upsampling block that never makes the upsampled map, which is the network's largest.

    Repeating pixels leaves their mean and variance alone, so BatchNorm may come first. The kernel weights that would
    fall on copies of one pixel can be added up beforehand, which turns the convolution into a transposed one.
    """

    def forward(self, x: Tensor) -> Tensor:
        scale = int(self.rescale.scale_factor)  # type: ignore[arg-type]
        weight = self.enc1.weight
        # Along each axis, a pixel has `scale` copies, which reach `scale + 2` outputs through a kernel of size 3.
        # on_pixel[i, j] is 1 if the kernel's j-th weight falls on one of those copies for the i-th output.
        outputs = torch.arange(scale + 2, device=x.device)
        copy_index = outputs[:, None] + torch.arange(-2, 1, device=x.device)
        on_pixel = ((copy_index >= 0) & (copy_index < scale)).to(weight.dtype)
        kernel = on_pixel @ weight @ on_pixel.T
        kernel = kernel.transpose(0, 1)  # A transposed convolution has its input channels first.

        x = self.bn(x)
        x = F.conv_transpose2d(x, kernel, self.enc1.bias, stride=scale, padding=1).relu_()
        return self.enc2(x).relu_()


def _conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _concat(*maps: Tensor) -> Tensor:
    return torch.cat(maps, dim=1).contiguous(memory_format=torch.channels_last)


def _conv_of_concat(layer: nn.Conv2d, first: Tensor, second: Tensor) -> Tensor:
    """Return `layer(_concat(first, second))`, without copying two maps of full size."""
    first_weight, second_weight = layer.weight.chunk(2, dim=1)
    result = F.conv2d(first, first_weight, layer.bias, padding=1)
    return result.add_(F.conv2d(second, second_weight, padding=1))


def kl_divergence(mean: Tensor, log_var: Tensor, free: float = 0.0) -> Tensor:
    """Return each image's KL divergence from N(0, I) in nats. The first `free` nats of each dimension do not count.

    With the closed form, there is no prior distribution whose tensors could be on the wrong device.
    """
    per_dimension = (mean.square() + log_var.exp() - log_var - 1) / 2
    if free:
        per_dimension = (per_dimension - free).relu()
    return per_dimension.sum(1)
