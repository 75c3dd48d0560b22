"""Small generated sets, so that every model trains offline. They are the same on every call."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .formats.event_files import Events

Random = np.random.RandomState


def digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images (count, 28, 28) of printed digits, each turned, stretched and moved, and their labels."""
    random, parts = Random(0), {}
    for part, count in (("train", 2000), ("test", 400)):
        labels = np.arange(count) % 10
        parts[part] = np.stack([_digit(label, (28, 28), random) for label in labels.tolist()]), labels
    return parts


def moving_digits(sensor: tuple[int, int]) -> dict[str, tuple[list[Events], np.ndarray]]:
    """The events (x, y, time, polarity) that a camera would record as a digit circles, and their labels."""
    random, parts = Random(0), {}
    for part, count in (("train", 300), ("test", 50)):
        labels = np.arange(count) % 10
        parts[part] = [_record(_digit(label, sensor, random), random) for label in labels.tolist()], labels
    return parts


def chests(size: tuple[int, int], classes: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images of dark lungs in a bright, ribbed chest, and masks that cut the lungs into `classes - 1` bands."""
    random, parts = Random(0), {}
    for part, count in (("train", 80), ("test", 16)):
        images, masks = zip(*(_chest(size, classes, random) for _ in range(count)), strict=True)
        parts[part] = np.stack(images), np.stack(masks)
    return parts


def brains(count: int = 120, side: int = 28) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Volumes whose ventricles widen and whose cortex thins with `age`, and whose shape hints at `sex`."""
    random = Random(0)
    ages, sexes = random.randint(20, 81, count), np.arange(count) % 2
    return [_brain(side, age, sex, random) for age, sex in zip(ages.tolist(), sexes.tolist(), strict=True)], {
        "age": ages,
        "sex": sexes,
    }


def _brain(side: int, age: float, sex: float, random: Random) -> np.ndarray:
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, side) + random.uniform(-0.1, 0.1) for _ in range(3)), indexing="ij")

    def ellipsoid(across: np.ndarray, radii: np.ndarray) -> np.ndarray:
        distance = np.sqrt((across / radii[0]) ** 2 + (y / radii[1]) ** 2 + (z / radii[2]) ** 2)
        return np.clip((1 - distance) * radii.min() * side / 2 + 0.5, 0, 1)

    head = np.array([0.66 + 0.1 * sex, 0.85, 0.7]) * random.uniform(0.93, 1.07, 3)
    wear = (age - 20) / 60 + random.normal(0, 0.08)
    ventricles = ellipsoid(np.abs(x) - 0.2, np.array([0.08, 0.3, 0.12]) * (1 + wear))
    tissue = 0.5 * ellipsoid(x, head) + 0.4 * ellipsoid(x, head - 0.2 + 0.08 * wear) - 0.7 * ventricles
    return tissue * (1 + random.uniform(-0.2, 0.2) * y) + random.normal(0, 0.03, x.shape)


@cache
def _glyph(label: int) -> Image.Image:
    image = Image.new("L", (64, 64))
    ImageDraw.Draw(image).text((32, 32), str(label), 255, ImageFont.load_default(52), "mm", stroke_width=1)
    return image


def _digit(label: int, size: tuple[int, int], random: Random) -> np.ndarray:
    warp = np.eye(2) + random.uniform(-0.2, 0.2, (2, 2))
    offset = 32 - warp @ (32, 32) + random.uniform(-4, 4, 2)
    matrix = np.column_stack([warp, offset]).ravel().tolist()
    image = _glyph(label).transform((64, 64), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def _record(image: np.ndarray, random: Random, ticks: int = 60) -> Events:
    angles = np.linspace(0, 2 * np.pi, ticks + 1)
    still, smooth = Image.fromarray(image), Image.Resampling.BILINEAR
    views = [
        still.transform(still.size, Image.Transform.AFFINE, (1, 0, 2 * np.cos(a), 0, 1, 2 * np.sin(a)), smooth)
        for a in angles
    ]
    change = np.diff(np.array(views, np.float32), axis=0)
    time, y, x = np.nonzero(np.abs(change) / 24 + 0.002 > random.random_sample(change.shape))
    return x, y, time, (change[time, y, x] > 0).astype(np.int64)


def _chest(size: tuple[int, int], classes: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.meshgrid(np.linspace(-1, 1, size[0]), np.linspace(-1, 1, size[1]), indexing="ij")
    y, x = y + random.uniform(-0.15, 0.15), x + random.uniform(-0.15, 0.15)

    def ellipse(*shape: float) -> np.ndarray:
        middle_y, middle_x, height, width = np.array(shape) * random.uniform(0.85, 1.15, 4)
        return ((y - middle_y) / height) ** 2 + ((x - middle_x) / width) ** 2 < 1

    body, heart = ellipse(0.1, 0, 1.3, 0.9), ellipse(0.35, 0.1, 0.3, 0.28)
    lungs = (ellipse(-0.05, -0.38, 0.6, 0.26) | ellipse(-0.05, 0.38, 0.6, 0.26)) & ~heart
    ribs = np.sin(random.uniform(18, 26) * (y - 0.3 * x**2))
    image = 0.1 + 0.6 * body - 0.35 * lungs + 0.08 * ribs * body + random.normal(0, 0.04, size)
    bands = np.digitize(y, np.linspace(-0.65, 0.55, classes)[1:-1]) + 1
    return (image.clip(0, 1) * 255).astype(np.uint8), (lungs * bands).astype(np.uint8)
