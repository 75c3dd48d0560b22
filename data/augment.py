"""Augmentations of whole batches, on the batch's own device.

Each takes uniform `noise` in [0, 1) with one row per sample. What happens to a sample depends only on its own row.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_DISCS = 10
MAX_DISCS = 20
# How many uniform numbers each augmentation needs for one sample.
OCCLUSION_NOISE = 4 + 3 * MAX_DISCS
WARP_NOISE = 5
VOLUME_WARP_NOISE = 11
EVENT_NOISE = 8

HALF_BRIGHTNESS = 0.85  # The brightness of the covered half of an image.
DISC_GRID = 48  # Discs are drawn on a coarse grid of this size, since they are blurred anyway.


def occlude(images: Tensor, noise: Tensor, probability: float = 0.5) -> Tensor:
    """Mimic opacities, as Selvan et al. do: cover one half of an image, or add 10 to 20 blurred discs.

    `images` are (batch, channels, height, width) in [0, 1], and `noise` is (batch, OCCLUSION_NOISE).
    """
    noise = noise.to(images.dtype)
    apply_noise, kind_noise, side_noise, count_noise = noise[:, :4].T.reshape(4, -1, 1, 1, 1)
    y = _centres(images.shape[2], images)[:, None]
    x = _centres(images.shape[3], images)

    # The four quarters of the range of `side_noise` choose the left, right, top and bottom half.
    left_or_right = (x < 0.5) == (side_noise < 0.25)
    top_or_bottom = (y < 0.5) == (side_noise < 0.75)
    half = torch.where(side_noise < 0.5, left_or_right, top_or_bottom)
    with_half_covered = images.masked_fill(half, HALF_BRIGHTNESS)

    discs = _draw_discs(noise[:, 4:], count_noise)
    discs = F.interpolate(discs, images.shape[2:], mode="bilinear")
    with_discs = (images + discs).clamp(max=1)

    occluded = torch.where(kind_noise < 0.5, with_half_covered, with_discs)
    return torch.where(apply_noise < probability, occluded, images)


def mirror(images: Tensor, masks: Tensor, noise: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Flip half of the images and their masks along `axis`, which counts from the end.

    `noise` has one number for each sample.
    """

    def flip_some(batch: Tensor) -> Tensor:
        is_flipped = noise.view(-1, *[1] * (batch.dim() - 1)) < 0.5
        return torch.where(is_flipped, batch.flip(axis), batch)

    return flip_some(images), flip_some(masks)


def warp(images: Tensor, masks: Tensor, noise: Tensor, amount: float, fill: int = 0) -> tuple[Tensor, Tensor]:
    """Shift and stretch images and their masks by up to `amount` of each side, and rotate them by as many radians.

    `masks` are (batch, height, width) or (batch, raters, height, width), and `noise` is (batch, WARP_NOISE). Pixels
    from outside the image are 0, and their class is `fill`.
    """
    signed_noise = 2 * noise.to(images.dtype)[:, :, None] - 1
    shifts, stretches, angle = (amount * signed_noise).split([2, 2, 1], dim=1)

    # In the grid each side runs from -1 to 1, so the matrix is corrected for the aspect ratio.
    height, width = images.shape[2:]
    sides = _column_vector([width, height], like=shifts)
    matrix = _rotate_and_stretch(angle, stretches) * sides.mT / sides
    return _resample(images, masks, torch.cat([matrix, 2 * shifts], dim=2), fill)


def warp_volumes(
    volumes: Tensor, masks: Tensor, noise: Tensor, amount: float, spacing: Sequence[float], fill: int = 0
) -> tuple[Tensor, Tensor]:
    """Do to volumes (batch, channels, x, y, z) what `warp` does to images, and change their contrast and brightness.

    `noise` is (batch, VOLUME_WARP_NOISE). The rotation is one in millimeters, whatever the voxels' `spacing`.
    """
    signed_noise = 2 * noise.to(volumes.dtype)[:, :, None] - 1
    shifts, stretches, angles, levels = (amount * signed_noise).split([3, 3, 3, 2], dim=1)

    matrix = torch.diag_embed(1 + stretches[:, :, 0])
    for angle in angles.unbind(1):  # Each pass turns the first two axes, and then moves the third to the front.
        turned = _rotate_and_stretch(angle[:, None], 0 * angles[:, :2]) @ matrix[:, :2]
        matrix = torch.cat([matrix[:, 2:], turned], dim=1)
    extents = [side * step for side, step in zip(volumes.shape[2:], spacing, strict=True)]
    sides = _column_vector(extents[::-1], like=shifts)  # The grid lists the last axis first.
    theta = torch.cat([matrix * sides.mT / sides, 2 * shifts], dim=2)

    contrast, brightness = levels.view(-1, 2, 1, 1, 1, 1).unbind(1)
    return _resample(volumes * (1 + contrast) + brightness, masks, theta, fill)


def _resample(images: Tensor, masks: Tensor, theta: Tensor, fill: int) -> tuple[Tensor, Tensor]:
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    planes = masks.reshape(len(masks), -1, *images.shape[2:])
    shifted_masks = planes.to(grid.dtype) - fill  # `grid_sample` can only pad with zeros.
    warped_masks = F.grid_sample(shifted_masks, grid, "nearest", align_corners=False) + fill
    warped_images = F.grid_sample(images, grid, align_corners=False)
    return warped_images, warped_masks.view(masks.shape).to(masks.dtype)


def perturb_events(
    events: Tensor,
    noise: Tensor,
    size: Sequence[int],
    *,
    shift: int = 0,
    rotate: float = 0,
    zoom: float = 0,
    erase: float = 0,
) -> Tensor:
    """Stretch, rotate and shift each list of events (batch, 5, n), and drop the events inside a random square.

    `noise` is (batch, EVENT_NOISE). Each amount is an upper limit: `shift` in pixels, `rotate` in degrees, and
    `zoom` and `erase` as a fraction of the sides of `size`. Events may end up outside the sensor.
    """
    noise = noise.double()[:, :, None]
    shift_noise, zoom_noise, angle_noise, corner_noise, extent_noise = noise.split([2, 2, 1, 2, 1], dim=1)
    frames_and_polarities, positions, counts = events.split([2, 2, 1], dim=1)
    sides = _column_vector(size, like=noise)

    if rotate or zoom:
        angle = (2 * angle_noise - 1) * math.radians(rotate)
        stretches = zoom * (2 * zoom_noise - 1)
        matrix = _rotate_and_stretch(angle, stretches)
        # This is center + matrix @ (positions - center), with a single pass over the events.
        center = (sides - 1) / 2
        positions = torch.baddbmm(center - matrix @ center, matrix, positions.double())
        positions = positions.round_().to(events.dtype)

    offsets = (shift_noise * (2 * shift + 1)).floor() - shift
    positions = positions + offsets.to(events.dtype)

    if erase:
        extent = erase * extent_noise
        start = (corner_noise * (1 - extent) * sides).to(events.dtype)
        length = (extent * sides).to(events.dtype)
        is_outside = (positions < start) | (positions >= start + length)
        counts = counts * is_outside.any(1, keepdim=True)
    return torch.cat([frames_and_polarities, positions, counts], dim=1)


def perturb_images(
    images: Tensor, noise: Tensor, *, shift: int = 0, rotate: float = 0, zoom: float = 0, erase: float = 0
) -> Tensor:
    """Do to images (batch, channels, height, width) what `perturb_events` does to events. No gray level changes."""
    batch, _, height, width = images.shape
    rows = torch.arange(height, device=images.device).repeat_interleave(width)
    columns = torch.arange(width, device=images.device).repeat(height)
    ones = torch.ones_like(rows)
    # Each pixel is moved as if it were an event, and takes the value of the place where it lands. That leaves no holes.
    pixels = torch.stack([ones, ones, rows, columns, ones]).expand(batch, -1, -1)
    moved = perturb_events(pixels, noise, (height, width), shift=shift, rotate=rotate, zoom=zoom, erase=erase)
    _, _, y, x, is_kept = moved.unbind(1)
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    places = (y * width + x) * is_inside
    values = images.flatten(2).take_along_dim(places[:, None], dim=2)
    return (values * (is_inside * is_kept)[:, None]).view_as(images)


def _rotate_and_stretch(angle: Tensor, stretches: Tensor) -> Tensor:
    """Return matrices (batch, 2, 2) that scale the two axes by 1 + `stretches` and then rotate by `angle`."""
    cos = angle.cos()
    sin = angle.sin()
    rotation = torch.cat([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    return rotation * (1 + stretches.mT)


def _draw_discs(noise: Tensor, count_noise: Tensor) -> Tensor:
    """Return the brightness (batch, 1, DISC_GRID, DISC_GRID) that the soft-edged discs add to each image."""
    center_y, center_x, radius_noise = noise.reshape(-1, 3, MAX_DISCS, 1, 1).unbind(1)
    grid = _centres(DISC_GRID, noise)
    distance = ((grid[:, None] - center_y).square() + (grid - center_x).square()).sqrt()
    radius = 0.04 + 0.1 * radius_noise
    discs = ((radius - distance) / 0.06 + 0.5).clamp(0, 1)

    num_discs = MIN_DISCS + (count_noise * (MAX_DISCS - MIN_DISCS + 1)).floor()
    is_used = torch.arange(MAX_DISCS, device=noise.device).view(-1, 1, 1) < num_discs
    return 0.3 * (discs * is_used).sum(1, keepdim=True)


def _column_vector(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` as a tensor (len(values), 1). It is filled on the device, which avoids a copy from the CPU."""
    return torch.stack([like.new_full((1,), value) for value in values])


def _centres(count: int, like: Tensor) -> Tensor:
    """Return the centers of `count` pixels that span the range from 0 to 1."""
    return (torch.arange(count, device=like.device, dtype=like.dtype) + 0.5) / count
