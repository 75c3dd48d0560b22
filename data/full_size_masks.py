"""Masks at the size of their files, against which the scores are measured."""

import zlib
from collections.abc import Sequence

import numpy as np

from .files.cache import Arrays, decode_once
from .formats.mask_encoding import MaskEncoding, class_indices
from .formats.masks import MaskSource

SHAPE_BYTES = 8  # A packed mask begins with its height and its width.


class FullSizeMasks:
    """The class indices of every sample of every split. They are kept compressed, and unpacked one at a time."""

    def __init__(self, raters: Sequence[Arrays], shapes: Sequence[Sequence[int]] = ()) -> None:
        """A volume's mask is stored as one plane, so volumes need their `shapes`."""
        self.raters = raters
        self.shapes = shapes

    @classmethod
    def read(
        cls, masks: Sequence[Sequence[MaskSource]], encoding: MaskEncoding, shapes: Sequence[Sequence[int]] = ()
    ) -> "FullSizeMasks":
        """`masks` has, for each sample, a mask from each rater."""
        raters = [decode_once(rater, _decode_packed, encoding=encoding) for rater in zip(*masks, strict=True)]
        return cls(raters, shapes)

    @classmethod
    def of(cls, masks: Sequence[np.ndarray]) -> "FullSizeMasks":
        return cls([Arrays.of([_pack(mask) for mask in masks])])

    def __getitem__(self, number: int) -> np.ndarray:
        """Return (raters, height, width), or (raters, x, y, z)."""
        planes = np.stack([_unpack(rater[number]) for rater in self.raters])
        return planes.reshape(-1, *self.shapes[number]) if self.shapes else planes


def _decode_packed(mask: MaskSource, encoding: MaskEncoding) -> np.ndarray:
    return _pack(class_indices(mask.read(), encoding))


def _pack(labels: np.ndarray) -> np.ndarray:
    shape = np.array(labels.shape, "<u4").tobytes()
    pixels = zlib.compress(np.ascontiguousarray(labels, np.uint8).data, level=1)
    return np.frombuffer(shape + pixels, np.uint8)


def _unpack(packed: np.ndarray) -> np.ndarray:
    height, width = packed[:SHAPE_BYTES].view("<u4")
    pixels = zlib.decompress(packed[SHAPE_BYTES:].data)
    return np.frombuffer(pixels, np.uint8).reshape(height, width)
