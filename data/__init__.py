"""Readers, demo sets and batched augmentations.

Datasets return CPU tensors. Augmentations take a batch on any device, and their noise as an argument.
"""

from .augment import EVENT_NOISE, OCCLUSION_NOISE, WARP_NOISE, occlude, perturb_events, warp
from .classification import load_images
from .errors import DataError
from .events import load_events
from .parts import Parts
from .segmentation import load_segmentation
from .views import add_noise, blur, crop_resize, cutout, flip, random_view, rotate, view_noise
from .volume_segmentation import load_volume_segmentation
from .volumes import load_volumes

__all__ = [
    "EVENT_NOISE",
    "OCCLUSION_NOISE",
    "WARP_NOISE",
    "DataError",
    "Parts",
    "add_noise",
    "blur",
    "crop_resize",
    "cutout",
    "flip",
    "load_events",
    "load_images",
    "load_segmentation",
    "load_volume_segmentation",
    "load_volumes",
    "occlude",
    "perturb_events",
    "random_view",
    "rotate",
    "view_noise",
    "warp",
]
