"""Broadcasting an object that holds large tensors, such as a checkpoint.

`broadcast_object_list` alone would make several copies of all tensors, and with NCCL one of them on the GPU. Here the
pickle holds only a number for each large tensor, and those travel one by one.
"""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MIN_LARGE_BYTES = 2**20


def send(value: Any, device: torch.device) -> None:
    """Rank 0 calls this, while all others call `receive`."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    specs = [(tensor.shape, tensor.dtype) for tensor in pickler.tensors]
    dist.broadcast_object_list([stream.getvalue(), specs])
    for tensor in pickler.tensors:
        _broadcast_bytes(tensor.detach().to(device).contiguous())


def receive(device: torch.device) -> Any:
    received: list[Any] = [None, None]
    dist.broadcast_object_list(received)
    pickled, specs = received
    unpickler = _Unpickler(io.BytesIO(pickled))
    for shape, dtype in specs:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        _broadcast_bytes(tensor)
        unpickler.tensors.append(tensor.cpu())
    return unpickler.load()


def _broadcast_bytes(tensor: Tensor) -> None:
    dist.broadcast(tensor.view(-1).view(torch.uint8), src=0)  # Not every backend knows every dtype.


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        is_plain_tensor = type(value) is Tensor and value.layout == torch.strided and value.is_cpu
        if not is_plain_tensor or value.nbytes < MIN_LARGE_BYTES:
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def persistent_load(self, number: int) -> Tensor:
        return self.tensors[number]
