"""Making each kernel give the same bits each time, and recording what else the bits depend on."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits

from ..errors import RunError
from ..findings import error_location

NONDETERMINISTIC_OP = re.compile(r"(.+?) does not have a deterministic implementation")

# The versions of those among these libraries that the run has imported are recorded.
LIBRARIES = (
    *("torch", "torchvision", "triton", "accelerate", "numpy", "scipy", "PIL"),
    *("snntorch", "timm", "transformers", "peft", "datasets", "monai"),
)
# These are recorded in any case. numba is imported only when a spiking net first runs.
ALWAYS_RECORDED = ("anyrank", "numba")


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
        with patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
            yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        torch.backends.cudnn.benchmark = was_benchmark


@contextmanager
def naming_nondeterministic_ops() -> Iterator[None]:
    """torch's own message advises turning determinism off, which --shards does not allow."""
    try:
        yield
    except RuntimeError as error:
        match = NONDETERMINISTIC_OP.search(str(error))
        if not match:
            raise
        location = error_location(error)
        where = f"{location}: " if location else ""
        raise RunError(
            f"{where}{match[1]} has no deterministic algorithm on this device, so --shards cannot keep its promise. "
            "Replace that operation, or train without --shards."
        ) from None


def describe_environment(device: torch.device) -> dict[str, str]:
    """The CPU counts on a machine with GPUs too, since it loads and transforms the data."""
    environment = {"processor": f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})"}
    if device.type == "cuda":
        environment["GPU"] = torch.cuda.get_device_name(device)
        environment["CUDA"] = str(torch.version.cuda)
        environment["cuDNN"] = str(torch.backends.cudnn.version())
    else:
        environment["GPU"] = "none"
    environment["Python"] = platform.python_version()
    for name in ALWAYS_RECORDED:
        with suppress(importlib.metadata.PackageNotFoundError):
            environment[name] = importlib.metadata.version(name)
    for name in LIBRARIES:
        if name in sys.modules:
            environment[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
    return environment


def environment_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A library that only one of the two has imported is no change."""
    return [f"{name} changed from {old[name]} to {new[name]}" for name in old if new.get(name, old[name]) != old[name]]


def processor_name() -> str:
    with suppress(OSError):  # Only Linux has this file, and there `platform` knows no more than the architecture.
        match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        if match:
            return match[1]
    return platform.processor() or platform.machine()
