"""Small generated datasets, so that every model trains offline. They are the same on every call."""

from functools import cache

import numpy as np
from numpy.random import RandomState
from PIL import Image, ImageDraw, ImageFont

from .formats.event_files import Events


def digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each split's images (count, 28, 28) of randomly warped printed digits, and their labels."""
    rng = RandomState(0)
    splits = {}
    for split, count in (("train", 2000), ("test", 400)):
        labels = np.arange(count) % 10
        images = [_digit(label, (28, 28), rng) for label in labels.tolist()]
        splits[split] = (np.stack(images), labels)
    return splits


def moving_digits(sensor: tuple[int, int]) -> dict[str, tuple[list[Events], np.ndarray]]:
    """Return each split's recordings (x, y, time, polarity) of a digit that moves in a circle, and their labels."""
    rng = RandomState(0)
    splits = {}
    for split, count in (("train", 300), ("test", 50)):
        labels = np.arange(count) % 10
        recordings = []
        for label in labels.tolist():
            image = _digit(label, sensor, rng)
            recordings.append(_record(image, rng))
        splits[split] = (recordings, labels)
    return splits


def chests(size: tuple[int, int], classes: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each split's images of dark lungs in a bright chest, and masks that cut them into `classes - 1` bands."""
    rng = RandomState(0)
    splits = {}
    for split, count in (("train", 80), ("test", 16)):
        pairs = [_chest(size, classes, rng) for _ in range(count)]
        images, masks = zip(*pairs, strict=True)
        splits[split] = (np.stack(images), np.stack(masks))
    return splits


def brains(count: int = 120, side: int = 28) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Return volumes and their table. Ventricles widen and the cortex thins with `age`. The width hints at `sex`."""
    rng = RandomState(0)
    ages = rng.randint(20, 81, count)
    sexes = np.arange(count) % 2
    volumes = [_brain(side, age, sex, rng) for age, sex in zip(ages.tolist(), sexes.tolist(), strict=True)]
    return volumes, {"age": ages, "sex": sexes}


def _brain(side: int, age: float, sex: float, rng: RandomState) -> np.ndarray:
    axes = [np.linspace(-1, 1, side) + rng.uniform(-0.1, 0.1) for _ in range(3)]
    x, y, z = np.meshgrid(*axes, indexing="ij")

    def ellipsoid(x: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return 1 inside and 0 outside, with an edge that is about one voxel wide."""
        distance = np.sqrt((x / radii[0]) ** 2 + (y / radii[1]) ** 2 + (z / radii[2]) ** 2)
        return np.clip((1 - distance) * radii.min() * side / 2 + 0.5, 0, 1)

    head_radii = np.array([0.66 + 0.1 * sex, 0.85, 0.7]) * rng.uniform(0.93, 1.07, 3)
    atrophy = (age - 20) / 60 + rng.normal(0, 0.08)
    head = ellipsoid(x, head_radii)
    white_matter = ellipsoid(x, head_radii - 0.2 + 0.08 * atrophy)
    ventricles = ellipsoid(np.abs(x) - 0.2, np.array([0.08, 0.3, 0.12]) * (1 + atrophy))
    tissue = 0.5 * head + 0.4 * white_matter - 0.7 * ventricles
    bias_field = 1 + rng.uniform(-0.2, 0.2) * y
    return tissue * bias_field + rng.normal(0, 0.03, x.shape)


@cache
def _glyph(label: int) -> Image.Image:
    image = Image.new("L", (64, 64))
    font = ImageFont.load_default(52)
    ImageDraw.Draw(image).text((32, 32), str(label), fill=255, font=font, anchor="mm", stroke_width=1)
    return image


def _digit(label: int, size: tuple[int, int], rng: RandomState) -> np.ndarray:
    warp = np.eye(2) + rng.uniform(-0.2, 0.2, (2, 2))
    offset = 32 - warp @ (32, 32) + rng.uniform(-4, 4, 2)
    matrix = np.column_stack([warp, offset]).ravel().tolist()
    image = _glyph(label).transform((64, 64), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    height, width = size
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def _record(image: np.ndarray, rng: RandomState, ticks: int = 60) -> Events:
    """Move `image` in a circle. The more a pixel changes from one tick to the next, the likelier is an event."""
    still = Image.fromarray(image)
    frames = []
    for angle in np.linspace(0, 2 * np.pi, ticks + 1):
        shift = (1, 0, 2 * np.cos(angle), 0, 1, 2 * np.sin(angle))
        frames.append(still.transform(still.size, Image.Transform.AFFINE, shift, Image.Resampling.BILINEAR))
    change = np.diff(np.array(frames, np.float32), axis=0)
    probability = np.abs(change) / 24 + 0.002
    time, y, x = np.nonzero(probability > rng.random_sample(change.shape))
    polarity = (change[time, y, x] > 0).astype(np.int64)
    return x, y, time, polarity


def _chest(size: tuple[int, int], classes: int, rng: RandomState) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.meshgrid(np.linspace(-1, 1, size[0]), np.linspace(-1, 1, size[1]), indexing="ij")
    y = y + rng.uniform(-0.15, 0.15)
    x = x + rng.uniform(-0.15, 0.15)

    def ellipse(*shape: float) -> np.ndarray:
        center_y, center_x, radius_y, radius_x = np.array(shape) * rng.uniform(0.85, 1.15, 4)
        return ((y - center_y) / radius_y) ** 2 + ((x - center_x) / radius_x) ** 2 < 1

    body = ellipse(0.1, 0, 1.3, 0.9)
    heart = ellipse(0.35, 0.1, 0.3, 0.28)
    lungs = (ellipse(-0.05, -0.38, 0.6, 0.26) | ellipse(-0.05, 0.38, 0.6, 0.26)) & ~heart
    ribs = np.sin(rng.uniform(18, 26) * (y - 0.3 * x**2))
    image = 0.1 + 0.6 * body - 0.35 * lungs + 0.08 * ribs * body + rng.normal(0, 0.04, size)
    band_edges = np.linspace(-0.65, 0.55, classes)[1:-1]
    mask = lungs * (np.digitize(y, band_edges) + 1)
    return (image.clip(0, 1) * 255).astype(np.uint8), mask.astype(np.uint8)
