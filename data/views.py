"""Augmentations of whole batches of volumes (batch, channels, x, y, z), on the batch's own device.

Each takes its parameters with one row per sample. Flipping, cropping and blurring act on each axis separately, so
each is a small matrix per sample and axis, and all three together cost only three batched matrix products.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

VIEW_TRANSFORMS = ("flip", "crop", "blur", "rotate", "noise", "cutout")
CROP_SHARE = 0.75
CUTOUT_SHARE = 0.25
MAX_DEGREES = 10.0
SIGMA_RANGE = (0.1, 1.0)  # The blur's sigma is in voxels, and the noise's sigma is in the volume's own units.

# How many uniform numbers choose the transforms, and how many then set the crop, blur, rotation, noise and cutout.
_PARAMETER_SIZES = (len(VIEW_TRANSFORMS), 3, 1, 3, 1, 3)
_POOL_SIZE = 8192  # See `_normal_field`.
_BAND_ROWS = 24  # See `_apply_in_bands`.


def flip(volumes: Tensor, axes: Tensor) -> Tensor:
    """Mirror each sample along those of its three `axes` (batch, 3) that are true."""
    for axis in range(3):
        is_flipped = axes[:, axis].view(-1, 1, 1, 1, 1)
        volumes = torch.where(is_flipped, volumes.flip(2 + axis), volumes)
    return volumes


def crop_resize(volumes: Tensor, position: Tensor, share: Tensor | float = CROP_SHARE) -> Tensor:
    """Cut out `share` of each side, at a `position` (batch, 3) in [0, 1), and resize it back, trilinearly."""
    position = position.to(volumes.dtype)
    share = _per_sample(share, volumes)
    matrices = [_crop_matrix(side, position[:, axis], share) for axis, side in enumerate(volumes.shape[2:])]
    return _apply_matrices(volumes, matrices)


def blur(volumes: Tensor, sigma: Tensor | float) -> Tensor:
    """Apply a Gaussian blur with each sample's `sigma` in voxels. At the borders, the kernel is renormalized."""
    sigma = _per_sample(sigma, volumes)
    matrices = [_blur_matrix(side, sigma) for side in volumes.shape[2:]]
    return _apply_matrices(volumes, matrices)


def rotate(volumes: Tensor, degrees: Tensor) -> Tensor:
    """Rotate each sample about its center: about x, then y, then z by `degrees` (batch, 3). Edges are repeated."""
    inverse = _inverse_rotation(degrees, volumes)
    grid = _sampling_grid(inverse, volumes)
    if len(volumes) != 1:
        return F.grid_sample(volumes, grid, padding_mode="border", align_corners=False)
    # grid_sample runs in parallel only over the batch, so each plane of a single volume is passed as a sample.
    repeated = volumes.expand(volumes.shape[2], -1, -1, -1, -1)
    planes = F.grid_sample(repeated, grid.transpose(0, 1), padding_mode="border", align_corners=False)
    return planes.permute(2, 1, 0, 3, 4)


def add_noise(volumes: Tensor, sigma: Tensor | float, normal: Tensor) -> Tensor:
    """Add standard `normal` noise of the volumes' shape, times each sample's `sigma`."""
    sigma = _per_sample(sigma, volumes).view(-1, 1, 1, 1, 1)
    return torch.addcmul(volumes, sigma, normal)


def cutout(volumes: Tensor, position: Tensor, share: Tensor | float = CUTOUT_SHARE) -> Tensor:
    """Zero a box of `share` of each side, at a `position` (batch, 3) in [0, 1)."""
    share = _per_sample(share, volumes)
    sides = volumes.shape[2:]
    intervals = [_interval(side, position[:, axis], share) for axis, side in enumerate(sides)]
    if volumes.is_cpu and len(volumes) == 1:  # Slicing is faster than a mask, but a GPU would have to synchronize.
        slice_x, slice_y, slice_z = [slice(int(start), int(start + length)) for start, length in intervals]
        result = volumes.clone()
        result[..., slice_x, slice_y, slice_z] = 0
        return result

    inside = []
    for side, (start, length) in zip(sides, intervals, strict=True):
        indices = _indices(side, volumes)
        inside.append((indices >= start) & (indices < start + length))
    in_x, in_y, in_z = inside
    in_box = in_x[:, :, None, None] & in_y[:, None, :, None] & in_z[:, None, None, :]
    return volumes.masked_fill(in_box[:, None], 0)


def view_noise(shape: Sequence[int]) -> int:
    """Return how many uniform numbers `random_view` needs for one sample of `shape` (channels, x, y, z)."""
    return sum(_noise_sizes(shape))


def random_view(
    volumes: Tensor,
    noise: Tensor,
    transforms: Collection[str] = VIEW_TRANSFORMS,
    *,
    probability: float = 0.5,
    strength: float = 1.0,
) -> Tensor:
    """Apply each of `transforms` to each sample with `probability`. The flip swaps left and right, along x.

    `noise` is uniform in [0, 1), of shape (batch, view_noise(volumes.shape[1:])). A `strength` below 1 scales
    down what the crop removes, both sigmas and the angles. At 0, no transform changes anything.
    """
    unknown = set(transforms) - set(VIEW_TRANSFORMS)
    if unknown:
        raise ValueError(f"There is no transform {min(unknown)!r}. Choose from {', '.join(VIEW_TRANSFORMS)}.")
    if not volumes.is_cpu:
        # A GPU is fastest on the whole batch, and reading which transforms were chosen would make it synchronize.
        return _view(volumes, noise, transforms, probability, strength)

    # A CPU is fastest on one sample at a time, which fits its cache and needs only the chosen transforms.
    views = torch.empty_like(volumes)
    for index, sample_noise in enumerate(noise.to(volumes.dtype).split(1)):
        is_chosen = (sample_noise[0, : len(VIEW_TRANSFORMS)] < probability).tolist()
        chosen = {name for column, name in enumerate(VIEW_TRANSFORMS) if is_chosen[column] and name in transforms}
        views[index] = _view(volumes[index, None], sample_noise, chosen, probability, strength)[0]
    return views


def _view(volumes: Tensor, noise: Tensor, transforms: Collection[str], probability: float, strength: float) -> Tensor:
    """Run `transforms` on the whole batch. Where a transform was not chosen for a sample, its strength is 0."""
    columns = noise.to(volumes.dtype).split(_noise_sizes(volumes.shape[1:]), dim=1)
    choices, crop_position, blur_level, angles, noise_level, cutout_position, pool, offsets = columns
    strengths = {}
    for column, name in enumerate(VIEW_TRANSFORMS):
        chance = probability if name in transforms else 0.0
        is_chosen = choices[:, column] < chance
        strengths[name] = is_chosen.to(volumes.dtype) * strength

    matrix_transforms = {"flip", "crop", "blur"} & set(transforms)
    if matrix_transforms == {"flip"} and len(volumes) == 1 and volumes.is_cpu:
        if strengths["flip"].item() > 0:
            volumes = volumes.flip(2)
    elif matrix_transforms:
        share = 1 - (1 - CROP_SHARE) * strengths["crop"]
        sigma = _sigma(blur_level) * strengths["blur"]
        matrices = []
        for axis, side in enumerate(volumes.shape[2:]):
            matrices.append(_blur_matrix(side, sigma) @ _crop_matrix(side, crop_position[:, axis], share))
        is_flipped = strengths["flip"][:, None, None] > 0
        matrices[0] = torch.where(is_flipped, matrices[0].flip(2), matrices[0])
        volumes = _apply_matrices(volumes, matrices)
    if "rotate" in transforms:
        degrees = (2 * angles - 1) * MAX_DEGREES * strengths["rotate"][:, None]
        volumes = rotate(volumes, degrees)
    if "noise" in transforms:
        sigma = _sigma(noise_level) * strengths["noise"]
        volumes = add_noise(volumes, sigma, _normal_field(pool, offsets, volumes.shape))
    if "cutout" in transforms:
        share = CUTOUT_SHARE * strengths["cutout"].sign()  # The box has its full size at any strength above 0.
        volumes = cutout(volumes, cutout_position, share)
    return volumes


def _noise_sizes(shape: Sequence[int]) -> list[int]:
    """Return the lengths of the sections of one sample's noise: the parameters, the pool, and the offsets into it."""
    row_length = shape[-1]
    num_rows = math.prod(shape[:-1])
    return [*_PARAMETER_SIZES, _POOL_SIZE + row_length, num_rows]


def _normal_field(pool: Tensor, offsets: Tensor, shape: torch.Size) -> Tensor:
    """Return standard normal noise of `shape`. Each row along z is a window of the sample's `pool`, at a random offset.

    Drawing a separate number for every voxel would cost more than all the other transforms together.
    """
    normal = torch.special.ndtri(pool.clamp(1e-7, 1 - 1e-7))  # The inverse CDF turns uniform numbers into normal ones.
    windows = normal.flatten().unfold(0, shape[-1], 1)
    pool_starts = pool.shape[1] * torch.arange(len(pool), device=pool.device)[:, None]
    starts = (offsets * _POOL_SIZE).long() + pool_starts
    if pool.is_cpu and pool.dtype in (torch.float32, torch.float64):  # NumPy copies whole rows, many times faster.
        rows = windows.numpy()[starts.numpy()]
        return torch.from_numpy(rows).view(shape)
    return windows[starts].view(shape)


def _inverse_rotation(degrees: Tensor, volumes: Tensor) -> Tensor:
    """Return the matrices (batch, 3, 3) that map a voxel of the rotated volume to its source."""
    radians = degrees.to(volumes.dtype).deg2rad()
    cos = radians.cos()
    sin = radians.sin()
    identity = torch.eye(3, device=volumes.device, dtype=volumes.dtype).repeat(len(volumes), 1, 1)
    inverse = identity
    for axis, (i, j) in enumerate([(1, 2), (2, 0), (0, 1)]):  # A rotation about one axis mixes the other two.
        rotation = identity.clone()
        rotation[:, i, i] = cos[:, axis]
        rotation[:, i, j] = sin[:, axis]
        rotation[:, j, i] = -sin[:, axis]
        rotation[:, j, j] = cos[:, axis]
        # This is `inverse @ rotation`, written so that autocast does not lower its precision.
        inverse = (inverse[..., None] * rotation[:, None]).sum(2)
    return inverse


def _sampling_grid(inverse: Tensor, volumes: Tensor) -> Tensor:
    """Return each voxel's source (batch, x, y, z, 3) as grid_sample expects it: z first, and from -1 to 1."""
    sides = volumes.shape[2:]
    steps = torch.stack([inverse[:, axis] * 2 / sides[axis] for axis in (2, 1, 0)], dim=2)
    terms = []
    for axis, side in enumerate(sides):
        from_center = _indices(side, volumes) - (side - 1) / 2
        terms.append(from_center[:, None] * steps[:, None, axis])
    x, y, z = terms
    return x[:, :, None, None] + y[:, None, :, None] + z[:, None, None, :]


def _crop_matrix(side: int, position: Tensor, share: Tensor) -> Tensor:
    """Return matrices (batch, side, side) that crop one axis and resize it back by linear interpolation."""
    start, length = _interval(side, position, share.clamp(min=1 / side))
    indices = _indices(side, position)
    within_crop = (indices + 0.5) * length / side - 0.5
    source = start + within_crop.clamp(min=0).minimum(length - 1)
    distance = (source[:, :, None] - indices).abs()
    return (1 - distance).clamp(min=0)


def _blur_matrix(side: int, sigma: Tensor) -> Tensor:
    """Return matrices (batch, side, side) that blur one axis with a Gaussian, which is cut off at 4 sigma."""
    indices = _indices(side, sigma)
    sigma = sigma.clamp(min=1e-3)[:, None, None]
    distance = (indices[:, None] - indices).abs()
    gaussian = torch.exp(-0.5 * (distance / sigma).clamp(max=8).square())
    weights = gaussian * (distance <= 4 * sigma + 0.5)
    return weights / weights.sum(2, keepdim=True)


def _apply_matrices(volumes: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each sample along each axis by its matrix. Each product moves its axis to the end, without a copy."""
    batch, channels = volumes.shape[:2]
    needs_grad = volumes.requires_grad or any(matrix.requires_grad for matrix in matrices)
    if volumes.is_cpu and batch == 1 and not needs_grad:
        return _apply_in_bands(volumes, [matrix[0].to(volumes.dtype) for matrix in matrices])
    result = volumes.flatten(0, 1)
    for matrix in matrices:
        per_channel = matrix[:, None].expand(batch, channels, -1, -1).flatten(0, 1)
        result = result.reshape(batch * channels, matrix.shape[1], -1)
        result = torch.bmm(result.mT, per_channel.mT)
    return result.view(volumes.shape).to(volumes.dtype)


def _apply_in_bands(volume: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Do `_apply_matrices` for one sample, but skip the zeros: a band of neighboring rows uses only a few columns."""
    result = volume
    for matrix in reversed(matrices):
        lines = result.reshape(-1, len(matrix))
        result = lines.new_empty(len(matrix), len(lines))
        for band, result_band in zip(matrix.split(_BAND_ROWS), result.split(_BAND_ROWS), strict=True):
            nonzero_columns = np.flatnonzero(band.float().numpy().any(0))
            used = slice(nonzero_columns[0], nonzero_columns[-1] + 1)
            torch.mm(band[:, used], lines[:, used].T, out=result_band)
    channels_last = result.view(*volume.shape[2:], -1)
    return channels_last.movedim(-1, 0)[None]


def _interval(side: int, position: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and the length, each (batch, 1), of `share` of a side at a `position` in [0, 1)."""
    length = (share * side).round()[:, None]
    start = (position[:, None] * (side - length + 1)).floor()
    return start, length


def _sigma(uniform: Tensor) -> Tensor:
    low, high = SIGMA_RANGE
    return low + (high - low) * uniform[:, 0]


def _per_sample(value: Tensor | float, volumes: Tensor) -> Tensor:
    """Return a tensor (batch,) in the volumes' dtype. A number is repeated for every sample."""
    if isinstance(value, Tensor):
        return value.to(volumes.dtype)
    return volumes.new_full((len(volumes),), value)


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=like.dtype)
