"""Scans of any size with their masks, and the patches of one size that a network learns from."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .files.cache import Arrays
from .formats.mask_encoding import MaskEncoding, class_indices
from .formats.masked_scans import FOREGROUND_PLACES, VolumeMask, as_plane, foreground_places, resize_labels
from .parts import Samples, digest

FOREGROUND_SHARE = 0.5  # So many training patches are cut around a voxel of some foreground class.
PLACE_TYPE = np.dtype("<i4")


def decode_volume_mask(mask: VolumeMask, *, shapes: dict[str, tuple[int, ...]], encoding: MaskEncoding) -> np.ndarray:
    """Return the class indices in the mask's shape among `shapes`, followed by the bytes of its foreground places."""
    values = resize_labels(mask.volume().voxels, shapes[str(mask)])
    labels = class_indices(as_plane(values), encoding).ravel()
    places = foreground_places(labels, range(int(encoding.has_background), len(encoding.classes)))
    return np.concatenate([labels, places.astype(PLACE_TYPE).view(np.uint8)])


class MaskedScans:
    """All scans of all splits at the network's spacing, by their numbers. They are memory-mapped."""

    def __init__(
        self, voxels: Arrays, raters: Sequence[Arrays], shapes: Sequence[tuple[int, ...]], spacing: Sequence[float]
    ) -> None:
        self.voxels = voxels
        self.raters = raters
        self.shapes = shapes
        self.spacing = spacing

    @property
    def contents(self) -> str:
        return digest(self.voxels.contents, *(rater.contents for rater in self.raters), self.shapes)

    def scan(self, number: int) -> np.ndarray:
        """Return (channels, x, y, z)."""
        return self.voxels[number].reshape(-1, *self.shapes[number])

    def mask(self, number: int, rater: int = 0) -> np.ndarray:
        return self.raters[rater][number][: -FOREGROUND_PLACES * PLACE_TYPE.itemsize].reshape(self.shapes[number])

    def foreground_voxel(self, number: int, quantile: float) -> np.ndarray | None:
        """Return the indices of one of the raters' foreground voxels, among which all classes are equally common."""
        trailers = [rater[number][-FOREGROUND_PLACES * PLACE_TYPE.itemsize :] for rater in self.raters]
        places = np.concatenate(trailers).view(PLACE_TYPE)
        places = places[places >= 0]
        if not len(places):
            return None
        return np.array(np.unravel_index(places[int(quantile * len(places))], self.shapes[number]))


class Patches(Samples):
    """For each scan, one patch (channels, x, y, z), its masks (raters, x, y, z), and the scan's number.

    The patch is always the same one, unless the dataset comes from `at_random`.
    """

    def __init__(self, scans: MaskedScans, names: Sequence[str], size: Sequence[int], ignore_index: int | None) -> None:
        super().__init__(names, digest(scans.contents, size))
        self.scans = scans
        self.size = np.array(size)
        self.ignore_index = ignore_index
        self.is_random = False

    def at_random(self) -> "Patches":
        """The loader seeds torch's generator for each sample, so the patches do not depend on the processes."""
        patches = copy.copy(self)
        patches.is_random = True
        return patches

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        number = int(self.rows[index])
        start = self._choose_start(number)
        patch = _cut(self.scans.scan(number), start, self.size, fill=0).astype(np.float32)
        masks = [_cut(mask, start, self.size, fill=self.ignore_index or 0) for mask in self._masks(number)]
        return torch.from_numpy(patch), torch.from_numpy(np.stack(masks)), torch.tensor(number)

    def plain(self, index: int) -> tuple[Tensor, Tensor]:
        """Return the whole scan with its masks."""
        number = int(self.rows[index])
        voxels = self.scans.scan(number).astype(np.float32)
        return torch.from_numpy(voxels), torch.from_numpy(np.stack(self._masks(number)))

    def _masks(self, number: int) -> list[np.ndarray]:
        return [self.scans.mask(number, rater) for rater in range(len(self.scans.raters))]

    def _choose_start(self, number: int) -> np.ndarray:
        """Along an axis on which the scan is shorter than the patch, the start is negative, and all of it is taken."""
        noise = torch.rand(5, dtype=torch.float64).numpy() if self.is_random else np.array([0, 0.5, 0.5, 0.5, 0.5])
        kind, quantile, place = noise[0], noise[1], noise[2:]
        spare = self.scans.shapes[number] - self.size
        first = np.minimum(spare, 0)
        last = np.maximum(spare, 0)
        voxel = self.scans.foreground_voxel(number, quantile) if kind < FOREGROUND_SHARE else None
        if voxel is None:
            return first + (place * (last - first + 1)).astype(int)
        # The voxel lies anywhere in the patch's middle half, or the network would learn to expect it in the center.
        return (voxel - (self.size * (0.25 + place / 2)).astype(int)).clip(first, last)


def _cut(array: np.ndarray, start: np.ndarray, size: np.ndarray, fill: int) -> np.ndarray:
    """Cut a box out of the last three axes, and `fill` what lies outside of the array."""
    low = np.maximum(start, 0)
    high = np.minimum(start + size, array.shape[-3:])
    box = np.full((*array.shape[:-3], *size), fill, array.dtype)
    x, y, z = map(slice, low - start, high - start)
    box[..., x, y, z] = array[..., low[0] : high[0], low[1] : high[1], low[2] : high[2]]
    return box
