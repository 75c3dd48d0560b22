"""Computing a frozen network's features only once for each image."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import torch
from torch import Tensor, nn

from anyrank.data.files.cache import cache_root


class FeatureCache:
    """Looks features up by their image's contents, so it does not matter which process or batch a sample is in.

    They lie in a nameless file beside the decoded data, which the operating system keeps in memory if there is room.
    Features that do not fit on the disk are computed again. So are all on a GPU, where a lookup would make each step
    wait for the device.
    """

    def __init__(self, compute: Callable[[nn.Module, Tensor], Tensor]) -> None:
        """`compute(network, images)` returns (batch, features), and treats each image alone."""
        self.compute = compute
        self._file: IO[bytes] | None = None
        self._rows: dict[bytes, int] = {}  # The place in the file, by the image's hash.
        self._template = torch.empty(0, 0)  # It has no rows, and records their length and dtype.
        self._weights: list[Tensor] = []  # Those that gave the stored features.
        self._versions: list[tuple[int, int]] = []

    @torch.compiler.disable
    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        if not images.is_cpu or not os.access(cache_root(), os.W_OK):
            return self.compute(network, images)
        self._forget_if_changed(network)
        hashes = [hashlib.sha256(image).digest() for image in _as_bytes(images.contiguous())]
        missing = [index for index, key in enumerate(hashes) if key not in self._rows]
        if not missing:
            return self._read(hashes)

        computed = self.compute(network, images[missing]).contiguous()
        self._template = computed.new_empty(0, computed.shape[1])
        features = self._read(hashes)
        features[missing] = computed
        self._write([hashes[index] for index in missing], computed)
        return features

    def _forget_if_changed(self, network: nn.Module) -> None:
        """Loading the same weights again changes their versions, so the values have the last word."""
        weights = [*network.parameters(), *network.buffers()]
        versions = [(weight.data_ptr(), weight._version) for weight in weights]
        if versions == self._versions:
            return
        self._versions = versions
        if not self._weights or not all(map(torch.equal, weights, self._weights)):
            self._weights = [weight.detach().clone() for weight in weights]
            self._rows = {}

    def _read(self, hashes: list[bytes]) -> Tensor:
        """The rows of unknown images are left empty."""
        features = self._template.new_empty(len(hashes), self._template.shape[1])
        for key, row in zip(hashes, _as_bytes(features), strict=True):
            if key in self._rows:
                file = self._open()
                file.seek(self._rows[key] * len(row))
                file.readinto(row)  # type: ignore[attr-defined]
        return features

    def _write(self, hashes: list[bytes], features: Tensor) -> None:
        size = len(self._rows) * features[0].nbytes + features.nbytes
        if 2 * size > shutil.disk_usage(cache_root()).free:  # Checkpoints and other processes need room too.
            return
        file = self._open()
        for key, row in zip(hashes, _as_bytes(features), strict=True):
            file.seek(self._rows.setdefault(key, len(self._rows)) * len(row))
            file.write(row)

    def _open(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file


def _as_bytes(batch: Tensor) -> list[memoryview]:
    """Return the memory of each sample of a contiguous `batch`."""
    return [row.data for row in batch.view(len(batch), -1).view(torch.uint8).numpy()]
