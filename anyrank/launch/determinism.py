"""For --shards: making each kernel give the same bits each time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate.utils import patch_environment
from threadpoolctl import threadpool_limits


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """A CPU kernel splits its sums among its threads, so it gets only one. The same goes for NumPy's BLAS."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        if device.type == "cuda":
            stack.enter_context(deterministic_algorithms())
        yield


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """These are the settings of PyTorch's notes on reproducibility."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_benchmark = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # It would choose among algorithms by timing them.
    try:
        with patch_environment(CUBLAS_WORKSPACE_CONFIG=":4096:8"):
            yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        torch.backends.cudnn.benchmark = was_benchmark
