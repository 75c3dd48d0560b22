"""Telling that memory has run out. torch's own allocator, CUDA's libraries and Python each say so in their own way."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import RunError

ON_GPU = re.compile(r"CUDA (error: )?out of memory|_STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC(ATION)?_FAILED")
ON_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc")


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, RunError):
        return False
    return bool(ON_GPU.search(str(error)) or ON_HOST.search(str(error)))


def is_memory_of_gpu(error: BaseException) -> bool:
    """Call this on an error that `is_out_of_memory`."""
    return not isinstance(error, MemoryError) and not ON_HOST.search(str(error))


@contextmanager
def ignoring_out_of_memory() -> Iterator[None]:
    """Like `contextlib.suppress`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def free_memory() -> None:
    """Call this after the `except` block. Until then, the error's traceback holds on to the tensors."""
    gc.collect()
    torch.cuda.empty_cache()  # This does nothing without a GPU.
