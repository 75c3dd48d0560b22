"""A U-Net with a variational latent, after Selvan et al. 2020 (arXiv 2005.10052).

Layers carry the names that they have in the published weights.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError
from .segmentation import dice, full_precision, predicted_classes, segmentation_loss

__all__ = ["UVAE", "Segmentation", "dice", "kl_divergence", "predicted_classes", "segmentation_loss"]

POOLING = (4, 4, 2, 2)  # By how much each level of the U-Net shrinks an image.
UNET_STRIDE = math.prod(POOLING)
SMALLEST_HALVED = 8  # A shorter side of a volume's map stays as it is.

Scale = tuple[int, ...]  # A factor for each axis.


class _AveragePool3d(nn.Module):
    """This is `nn.AvgPool3d`, whose gradient on a GPU counts as not deterministic, so that --shards would refuse it."""

    def __init__(self, kernel_size: Scale) -> None:
        super().__init__()
        self.kernel_size = kernel_size

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)  # This is how the values lie in memory.
        for axis, scale in enumerate(self.kernel_size, start=1):
            x = x.unflatten(axis, (-1, scale)).mean(axis + 1)
        return x.movedim(-1, 1)


class Layers(NamedTuple):
    """What differs between images and volumes."""

    conv: Any
    pool: Any
    convolve: Any
    convolve_transposed: Any
    memory_format: torch.memory_format


LAYERS = {
    2: Layers(nn.Conv2d, nn.AvgPool2d, F.conv2d, F.conv_transpose2d, torch.channels_last),
    3: Layers(nn.Conv3d, _AveragePool3d, F.conv3d, F.conv_transpose3d, torch.channels_last_3d),
}


class Segmentation(NamedTuple):
    """Logits and the posterior over z, which has no columns in the U-Net-only variant."""

    logits: Tensor
    mean: Tensor
    log_var: Tensor


class UVAE(nn.Module):
    """Segments images of one `size` into `classes`, background included. Two classes share one logit.

    `latent=0` is the U-Net-only variant. With a `depth` below 4, the U-Net has fewer levels and sees only a part of the
    image around each pixel, while z still comes from all of it.

    A `size` of three sides makes it a network for volumes. Its levels then halve the axes as the voxels' `spacing`
    suggests, and it has GroupNorm, because a batch of volumes is too small for BatchNorm.

    `published=True` restores what the published network does
    differently: a softplus that keeps sigma above 1, two one-channel ReLUs that can die, no padding, and
    torch's defaults for initial weights and BatchNorm.
    """

    def __init__(
        self,
        size: Sequence[int] = (128, 128),
        channels: int = 1,
        classes: int = 2,
        *,
        width: int = 8,
        latent: int = 8,
        depth: int = 4,
        published: bool = False,
        spacing: Sequence[float] = (1, 1, 1),
    ) -> None:
        super().__init__()
        if published and any(side % UNET_STRIDE for side in size):
            raise ModelError(
                f"The published network needs sides that are multiples of {UNET_STRIDE}, not "
                f"{size[0]}x{size[1]}. Choose such a size, or the default network, which takes any."
            )
        if not 1 <= depth <= len(POOLING):
            raise ModelError(f"The depth must be between 1 and {len(POOLING)}, not {depth}.")
        dims = len(size)
        if dims == 3:
            pooling = _halvings(size, spacing, depth)
            latent_pooling = pooling + [(1, 1, 1)] * (4 - len(pooling))
            strides = _product(pooling)
            depth = len(pooling)
        else:
            pooling = [(scale, scale) for scale in POOLING[:depth]]
            latent_pooling = [(2, 2)] * 4
            strides = (UNET_STRIDE, UNET_STRIDE)
        self.size = tuple(size)
        self.levels = range(2, depth + 2)  # The published weights number the blocks from 2.
        self.latent = latent
        self.published = published
        # Images are padded on the right and at the bottom, up to a multiple of the stride.
        padded = [side + -side % stride for side, stride in zip(size, strides, strict=True)]
        self.padding = tuple(amount for axis in reversed(range(dims)) for amount in (0, padded[axis] - size[axis]))
        area = math.prod(padded)
        deepest_area = area // math.prod(_product(pooling))
        n = width

        # The U-Net's encoder.
        self.uEnc11 = _conv(channels, n, dims)
        self.uEnc12 = _conv(n, n, dims)
        level_widths = [n * 2**level for level in range(depth + 1)]  # The first is that of the two layers above.
        for index, level in enumerate(self.levels):
            self.add_module(f"uEnc{level}", _Block.down(level_widths[index], pooling[index]))

        if dims == 2 and deepest_area == 1:
            self.uEnc5.bn = OnePixelBatchNorm(level_widths[-2])  # type: ignore[union-attr]

        if latent:
            # The variational encoder, from an image to the posterior over z.
            self.enc11 = _conv(channels, n, dims)
            self.enc12 = _conv(n, n, dims)
            self.enc2 = _Block.down(n, latent_pooling[0])
            self.enc3 = _Block.down(2 * n, latent_pooling[1])
            self.enc4 = _Block.down(4 * n, latent_pooling[2])
            self.enc5 = _Block.down(8 * n, latent_pooling[3])
            self.bot11 = nn.Conv1d(16 * n, 1, 1)
            self.bot12 = nn.Conv1d(area // math.prod(_product(latent_pooling)), 2 * latent, 1)
            # These layers turn z into a map of the same shape as the U-Net's deepest one.
            self.bot21 = nn.Conv1d(latent, deepest_area, 1)
            self.bot22 = nn.Conv1d(1, n, 1)
            self.bot23 = nn.Conv1d(n, 4 * n, 1)
            self.bot24 = nn.Conv1d(4 * n, level_widths[-1], 1)
            self.bottleneck = nn.ReLU() if published else nn.Identity()

        # The decoder. A block takes a level's map together with that of the block before it, or with z's map.
        for index, level in reversed(list(enumerate(self.levels))):
            is_alone = index == depth - 1 and not latent
            in_channels = level_widths[index + 1] * (1 if is_alone else 2)
            block_class = _FoldedBlock if math.prod(pooling[index]) > 4 and not published else _Block
            upsample = nn.Upsample(scale_factor=pooling[index])
            self.add_module(f"dec{level}", block_class(in_channels, level_widths[index], upsample, dims))
        num_logits = 1 if classes == 2 else classes
        self.dec11 = _conv(2 * n, n, dims)
        self.dec12 = _conv(n, num_logits, dims)

        if not published:
            self._init_for_stable_training()
        for layer in self.modules():
            if isinstance(layer, LAYERS[dims].conv):
                layer.to(memory_format=LAYERS[dims].memory_format)

    def _init_for_stable_training(self) -> None:
        # This extra key makes loading the published network's weights fail, since they would give other results here.
        self.register_buffer("revision", torch.tensor(1))
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and name not in ("dec12", "bot12"):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")  # With torch's default, signals fade.
            elif isinstance(layer, nn.BatchNorm2d):
                # The deepest maps may hold only a few values for each channel. With the usual 1e-5, rounding
                # errors are then magnified 300 times in each such layer, and training turns chaotic.
                layer.eps = 1e-2

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Segmentation:
        """Segment `images`. With standard normal `noise` (batch, latent) z is sampled, else it is the mean."""
        if images.shape[2:] != self.size:
            raise ModelError(f"This network takes images of size {self.size}, not {tuple(images.shape[2:])}.")
        images = F.pad(images, self.padding).to(memory_format=LAYERS[len(self.size)].memory_format)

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
        return Segmentation(logits[..., *map(slice, self.size)], mean, log_var)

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
    """Pooling or upsampling, then a normalization and two convolutions."""

    def __init__(self, in_channels: int, out_channels: int, rescale: nn.Module, dims: int) -> None:
        super().__init__()
        self.rescale = rescale
        self.bn = nn.BatchNorm2d(in_channels) if dims == 2 else nn.GroupNorm(math.gcd(in_channels, 8), in_channels)
        self.enc1 = _conv(in_channels, out_channels, dims)
        self.enc2 = _conv(out_channels, out_channels, dims)

    @classmethod
    def down(cls, in_channels: int, scale: Scale) -> "_Block":
        """Return a block that pools by `scale` and doubles the channels."""
        return cls(in_channels, 2 * in_channels, LAYERS[len(scale)].pool(scale), len(scale))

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
        scales = [int(scale) for scale in self.rescale.scale_factor]  # type: ignore[union-attr]
        kernel = self.enc1.weight
        for axis, scale in enumerate(scales, start=2):
            # Along this axis, a pixel has `scale` copies, which reach `scale + 2` outputs through a kernel of size 3.
            # on_pixel[i, j] is 1 if the kernel's j-th weight falls on one of those copies for the i-th output.
            outputs = torch.arange(scale + 2, device=x.device)
            copy_index = outputs[:, None] + torch.arange(-2, 1, device=x.device)
            on_pixel = ((copy_index >= 0) & (copy_index < scale)).to(kernel.dtype)
            kernel = (kernel.movedim(axis, -1) @ on_pixel.T).movedim(-1, axis)
        kernel = kernel.transpose(0, 1)  # A transposed convolution has its input channels first.

        x = self.bn(x)
        x = LAYERS[len(scales)].convolve_transposed(x, kernel, self.enc1.bias, stride=scales, padding=1).relu_()
        return self.enc2(x).relu_()


def _halvings(size: Sequence[int], spacing: Sequence[float], depth: int) -> list[Scale]:
    """Return how each level shrinks a volume. As in nnU-Net, thick slices wait until the other axes have caught up."""
    halvings: list[Scale] = []
    while len(halvings) < depth:
        strides = _product([(1, 1, 1), *halvings])
        steps = [
            step * stride if side >= SMALLEST_HALVED * stride else math.inf
            for side, step, stride in zip(size, spacing, strides, strict=True)
        ]
        if halvings and min(steps) == math.inf:
            break
        halvings.append(tuple(2 if step < 2 * min(steps) else 1 for step in steps))
    return halvings


def _product(scales: Sequence[Scale]) -> Scale:
    return tuple(map(math.prod, zip(*scales, strict=True)))


def _conv(in_channels: int, out_channels: int, dims: int) -> Any:
    return LAYERS[dims].conv(in_channels, out_channels, 3, padding=1)


def _concat(*maps: Tensor) -> Tensor:
    return torch.cat(maps, dim=1).contiguous(memory_format=LAYERS[maps[0].dim() - 2].memory_format)


def _conv_of_concat(layer: Any, first: Tensor, second: Tensor) -> Tensor:
    """Return `layer(_concat(first, second))`, without copying two maps of full size."""
    convolve = LAYERS[first.dim() - 2].convolve
    first_weight, second_weight = layer.weight.chunk(2, dim=1)
    result = convolve(first, first_weight, layer.bias, padding=1)
    return result.add_(convolve(second, second_weight, padding=1))


def kl_divergence(mean: Tensor, log_var: Tensor, free: float = 0.0) -> Tensor:
    """Return each image's KL divergence from N(0, I) in nats. The first `free` nats of each dimension do not count.

    With the closed form, there is no prior distribution whose tensors could be on the wrong device.
    """
    per_dimension = (mean.square() + log_var.exp() - log_var - 1) / 2
    if free:
        per_dimension = (per_dimension - free).relu()
    return per_dimension.sum(1)
