"""What the bits of a run with --shards depend on besides its options: the processors and the libraries."""

import importlib.metadata
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch

# The versions of those among these libraries that the run has imported are recorded.
LIBRARIES = (
    *("torch", "torchvision", "triton", "accelerate", "numpy", "scipy", "PIL"),
    *("snntorch", "timm", "transformers", "peft", "datasets", "monai"),
)
# These are recorded in any case. numba is imported only when a spiking net first runs.
ALWAYS_RECORDED = ("anyrank", "numba")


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
