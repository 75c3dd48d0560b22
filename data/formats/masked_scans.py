"""A scan and its mask: reading them, and bringing them to the voxel spacing at which a network works.

All arrays here are in the canonical orientation, whose axes run to the right, the front and the top.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .limits import LIMITS, require_within
from .masks import summarize_values
from .scans import Scan, Volume, format_sides, read_scan, resize, with_finite_values

Window = tuple[float, float] | None  # A range of values. Without one, each scan is standardized by itself.

GRID_NUMBERS = 19  # Three sides and an affine.
SAME_PLACE = 0.25  # Two voxels that are less than this share of their size apart are the same.
WINDOW_RADIUS = 2  # A window is mapped to the range from minus this to this, much as a standardized scan has.
FOREGROUND_PLACES = 1024  # So many foreground voxels of each mask are kept as candidates for a patch's center.


class Grid(NamedTuple):
    """Where a volume's voxels lie."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "Grid":
        return cls(tuple(map(int, numbers[:3])), np.reshape(numbers[3:GRID_NUMBERS], (4, 4)))

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def shape_at(self, spacing: Sequence[float]) -> tuple[int, ...]:
        """Return the sides of the same box in voxels of another `spacing`."""
        return tuple(max(1, round(side)) for side in self.spacing * self.shape / spacing)

    def misfit(self, other: "Grid", name: object) -> str | None:
        """Return why the `other` grid, which is that of `name`, is not this one."""
        if self.shape != other.shape:
            return f"it is {format_sides(self.shape)}, but {name} is {format_sides(other.shape)}"
        corners = np.array([[*corner, 1] for corner in itertools.product(*((0, side) for side in self.shape))])
        gaps = np.linalg.solve(self.affine, other.affine @ corners.T) - corners.T
        if np.abs(gaps).max() > SAME_PLACE:
            return f"the header of {name} gives another spacing, origin or direction. Save both with the same affine"
        return None


class ScanMeasure(NamedTuple):
    grid: Grid
    num_not_finite: int
    highest: float
    lowest: list[float]  # Of each channel.

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "ScanMeasure":
        """Unpack the result of `measure_scan`."""
        num_not_finite, highest, *lowest = numbers[GRID_NUMBERS:]
        return cls(Grid.from_numbers(numbers), int(num_not_finite), highest, lowest)

    def misfit(self, channels: int, spacing: Sequence[float]) -> str | None:
        """Return why a network for so many `channels` and this `spacing` cannot take the scan."""
        if len(self.lowest) != channels:
            return f"it has {len(self.lowest)} channel(s), not {channels}"
        shape = self.grid.shape_at(spacing)
        if channels * math.prod(shape) > LIMITS["voxels"] or max(shape) < 2 <= max(self.grid.shape):
            return (
                f"its voxels are {format_sides(self.grid.spacing.tolist())} mm, so at {format_sides(spacing)} mm it "
                f"would be {format_sides(shape)}. Check the units in its header, and --spacing"
            )
        return None


class ScanFiles(NamedTuple):
    """A scan with one or more channels. It has a file for each, or with `has_channels` they may be a fourth axis."""

    name: Path
    scans: tuple[Scan, ...]
    has_channels: bool = False

    def __str__(self) -> str:
        return str(self.name)

    @property
    def files(self) -> list[Path]:
        return [file for scan in self.scans for file in scan.files]

    def read(self) -> tuple[Volume, np.ndarray]:
        """Return the voxels (x, y, z, channels), and the affine that the first file itself has."""
        originals = [read_scan(scan, has_channels=self.has_channels) for scan in self.scans]
        volumes = [volume.canonical() for volume in originals]
        for scan, volume in zip(self.scans[1:], volumes[1:], strict=True):
            problem = grid_of(volumes[0]).misfit(grid_of(volume), scan)
            if problem:
                raise ValueError(problem)
        channels = [volume.voxels.reshape(*volume.voxels.shape[:3], -1) for volume in volumes]
        voxels = np.concatenate(channels, axis=3) if len(channels) > 1 else channels[0]
        return Volume(voxels, volumes[0].affine), originals[0].affine


class VolumeMask(NamedTuple):
    scan: Scan

    def __str__(self) -> str:
        return str(self.scan)

    @property
    def files(self) -> tuple[Path, ...]:
        return self.scan.files

    def volume(self) -> Volume:
        voxels, affine = read_scan(self.scan).canonical()
        values = np.round(voxels)
        # NIfTI may store whole numbers as scaled ones, which come back with a rounding error.
        if not (np.abs(values - voxels) < 0.01).all() or values.min() < 0:
            raise ValueError("a mask must hold whole numbers, none negative. Resample it with nearest neighbors")
        return Volume(values.astype(np.uint8 if values.max() < 256 else np.int64), affine)

    def read(self) -> np.ndarray:
        """Return the values as one plane, in which form the code for 2D masks can count and convert them."""
        return as_plane(self.volume().voxels)


class MaskedScan(NamedTuple):
    scan: ScanFiles
    mask: VolumeMask

    def __str__(self) -> str:
        return f"{self.scan} with {self.mask}"

    @property
    def files(self) -> list[Path]:
        return [*self.scan.files, *self.mask.files]


def as_plane(voxels: np.ndarray) -> np.ndarray:
    return voxels.reshape(len(voxels), -1)


def grid_of(volume: Volume) -> Grid:
    return Grid(volume.voxels.shape[:3], volume.affine)


def measure_scan(scan: ScanFiles, *, has_channels: bool) -> np.ndarray:
    """Return a `ScanMeasure` as a flat array, which can be cached. `has_channels` is then part of the cache's key."""
    volume, _ = scan._replace(has_channels=has_channels).read()
    voxels, num_not_finite = with_finite_values(volume.voxels)
    return np.concatenate([_grid_numbers(volume), [num_not_finite, voxels.max()], voxels.min((0, 1, 2))])


def measure_mask(mask: VolumeMask) -> np.ndarray:
    """Return the grid's numbers, followed by those of a `MaskSummary`."""
    volume = mask.volume()
    return np.concatenate([_grid_numbers(volume), summarize_values(as_plane(volume.voxels))])


def _grid_numbers(volume: Volume) -> np.ndarray:
    return np.concatenate([volume.voxels.shape[:3], volume.affine.ravel()])


def fit_scan(volume: Volume, spacing: Sequence[float], windows: Sequence[Window]) -> np.ndarray:
    """Return a network's input (channels, x, y, z) in float16, with the `spacing` and a window for each channel."""
    shape = grid_of(volume).shape_at(spacing)
    require_within(len(windows) * math.prod(shape), "voxels")
    channels = []
    for channel, window in zip(np.moveaxis(volume.voxels, 3, 0), windows, strict=True):
        voxels, _ = with_finite_values(channel)
        if window:
            low, high = window
            voxels = WINDOW_RADIUS * (2 * (voxels.clip(low, high) - low) / (high - low) - 1)
        else:
            voxels = (voxels - voxels.mean()) / (voxels.std() or 1)
        channels.append(resize(voxels, shape).numpy().astype(np.float16))
    return np.stack(channels)


def decode_scan_at(scan: ScanFiles, *, spacing: Sequence[float], windows: Sequence[Window]) -> np.ndarray:
    volume, _ = scan.read()
    return fit_scan(volume, spacing, windows).ravel()


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each voxel gets the class of the one in which its center lies."""
    for axis, (old, new) in enumerate(zip(labels.shape, shape, strict=True)):
        labels = labels.take(((np.arange(new) + 0.5) * old / new).astype(int), axis)
    return labels


def foreground_places(labels: np.ndarray, classes: range) -> np.ndarray:
    """Return flat indices that hold each of the `classes` in `labels` equally often, or -1 if it has none of them."""
    flat = labels.ravel()
    foreground = np.flatnonzero((flat >= classes.start) & (flat < classes.stop))
    values = flat[foreground]
    by_class = [foreground[values == label] for label in np.unique(values)] or [np.array([-1])]
    count = -(-FOREGROUND_PLACES // len(by_class))
    chosen = [places[((np.arange(count) + 0.5) * len(places) / count).astype(int)] for places in by_class]
    return np.stack(chosen, axis=1).ravel()[:FOREGROUND_PLACES]
