"""Computing a frozen network's features only once for each image."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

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
        self._folder = cache_root()
        self._file: IO[bytes] | None = None
        self._rows: dict[bytes, int] = {}  # The place in the file, by the image's hash.
        self._example = torch.empty(0)  # The features of some image, which show their length and dtype.
        self._weights: list[Tensor] = []  # Those that gave the stored features.
        self._versions: list[tuple[int, int]] = []

    @torch.compiler.disable
    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        if not images.is_cpu:
            return self.compute(network, images)
        self._forget_if_changed(network)
        rows = []
        for image in images.contiguous():
            key = hashlib.sha256(_memory_of(image)).digest()
            if key in self._rows:
                rows.append(self._read(key))
                continue
            # In a batch, the rounding would depend on the other images, and a resumed run would get other bits.
            self._example = self.compute(network, image[None].clone())[0].contiguous()
            self._write(key, self._example)
            rows.append(self._example)
        return torch.stack(rows)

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

    def _read(self, key: bytes) -> Tensor:
        features = torch.empty_like(self._example)
        self._seek(self._rows[key]).readinto(_memory_of(features))
        return features

    def _write(self, key: bytes, features: Tensor) -> None:
        size = (len(self._rows) + 1) * features.nbytes
        # Checkpoints and other processes need room too.
        if os.access(self._folder, os.W_OK) and 2 * size <= shutil.disk_usage(self._folder).free:
            self._seek(len(self._rows)).write(_memory_of(features))
            self._rows[key] = len(self._rows)

    def _seek(self, row: int) -> Any:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek(row * self._example.nbytes)
        return self._file


def _memory_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
