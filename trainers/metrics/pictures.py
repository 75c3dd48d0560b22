"""Laying a stack of images out in a grid, for the report, wandb and `anyrank inspect`."""

import math

import torch
from PIL import Image
from torch import Tensor

from ..recipe import Captioned, Pictures


def image_grid(images: Tensor) -> Image.Image:
    """Lay out images (count, 1 or 3, height, width) in [0, 1], with a white line between them."""
    pixels = (images.detach().float().cpu().clamp(0, 1) * 255).to(torch.uint8)
    tiles = pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    count, height, width, _ = tiles.shape
    columns = min(count, round(math.sqrt(2 * count)))
    rows = math.ceil(count / columns)

    grid = Image.new("RGB", (columns * (width + 1) - 1, rows * (height + 1) - 1), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(Image.fromarray(tile), (column * (width + 1), row * (height + 1)))
    return grid


def image_grids(pictures: Pictures) -> dict[str, Image.Image]:
    """Return a grid for each of a recipe's pictures that consists of images."""
    grids = {}
    for name, picture in pictures.items():
        images = picture.images if isinstance(picture, Captioned) else picture
        if isinstance(images, Tensor):
            grids[name] = image_grid(images)
    return grids
