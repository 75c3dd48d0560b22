"""The options and defaults of the built-in models. They have their own files so that `--help` needs no torch."""

from .barlow import BarlowOptions
from .base import ClassifierOptions, ImageOptions, Share, Size, Size3D, ZooOptions
from .hebbian import HebbianOptions
from .snn import SNNOptions
from .uvae import UVAEOptions

__all__ = [
    "BarlowOptions",
    "ClassifierOptions",
    "HebbianOptions",
    "ImageOptions",
    "SNNOptions",
    "Share",
    "Size",
    "Size3D",
    "UVAEOptions",
    "ZooOptions",
]
