"""Telling whether tensors are equal, bit for bit, without bringing them to the host."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .encoding import tensor_checksum

CHUNK = 2**20  # So many words are summed at a time, which bounds the memory that it takes.
WORDS_BY_SIZE = {1: torch.uint8, 2: torch.int16}


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return a number for each tensor, which changes if a single bit does. This waits for a GPU only once.

    The numbers differ between a CPU and a GPU. What is stored needs `tensor_checksum` instead.
    """
    on_gpu = {name: _weighted_sum(tensor) for name, tensor in tensors.items() if is_on_gpu(tensor)}
    device = next(iter(on_gpu.values())).device if on_gpu else None
    sums = torch.stack([each.to(device) for each in on_gpu.values()]).tolist() if on_gpu else []
    results = dict(zip(on_gpu, sums, strict=True))
    return {name: results[name] if name in results else tensor_checksum(each) for name, each in tensors.items()}


def is_on_gpu(tensor: Tensor) -> bool:
    """Under `anyrank check`, a tensor only claims to be."""
    return tensor.is_cuda and torch.cuda.is_initialized()


def checksum(tensor: Tensor) -> int:
    return checksums({"": tensor})[""]


def sum_of_bits(tensor: Tensor) -> Tensor:
    """A weaker checksum, which stays on the device and takes no memory. It misses values that have changed places."""
    values = tensor.detach()._values() if tensor.is_sparse else tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    words = values.view({**WORDS_BY_SIZE, 4: torch.int32, 8: torch.int64}[values.element_size()])
    return words.sum(dtype=words.dtype)


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Each word is multiplied by an odd random number for its position, and the sum wraps around at 64 bits."""
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    words = values.as_strided([values.numel()], [1]).view(WORDS_BY_SIZE.get(values.element_size(), torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in words.split(CHUNK):
        factors = _factors(tensor.device, len(chunk).bit_length())
        total = total * factors[0] + (chunk * factors[: len(chunk)]).sum()
    return total


@cache
def _factors(device: torch.device, bits: int) -> Tensor:
    numbers = np.random.default_rng(0).integers(2**63, size=min(2**bits, CHUNK))
    return torch.from_numpy(numbers | 1).to(device)
