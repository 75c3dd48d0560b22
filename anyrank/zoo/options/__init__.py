"""The options and defaults of the built-in models. They have their own files so that `--help` needs no torch."""

from .barlow import BarlowOptions
from .base import ClassifierOptions, ImageOptions, OneOrMore, Share, Size, Size3D, ZooOptions
from .hebbian import HEBBIAN_PRESETS, HebbianOptions
from .snn import SNNOptions
from .uvae import UVAEOptions

__all__ = [
    "HEBBIAN_PRESETS",
    "BarlowOptions",
    "ClassifierOptions",
    "HebbianOptions",
    "ImageOptions",
    "OneOrMore",
    "SNNOptions",
    "Share",
    "Size",
    "Size3D",
    "UVAEOptions",
    "ZooOptions",
]
