"""The parts of `torch.cuda` that answer a script and a recipe alike, because they place no tensor on a GPU."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .devices import OWN_GPU, is_on_gpu, parse_device
from .patching import returning
from .scripts.runtime.nvidia_smi import GPU_INDICES, GPU_NAME, MEBIBYTES

TOTAL_MEMORY = MEBIBYTES * 2**20
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
DO_NOTHING = (
    *("empty_cache", "ipc_collect", "set_per_process_memory_fraction", "set_stream", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    "reset_accumulated_memory_stats",
)


@contextmanager
def _doing_nothing(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Unlike `nullcontext`, this also serves as a decorator."""
    yield


CARD = {
    "get_device_name": GPU_NAME,
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(
        name=GPU_NAME, total_memory=TOTAL_MEMORY, major=8, minor=0, multi_processor_count=108
    ),
}
FIXED_ANSWERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(DO_NOTHING, returning(None)),
    **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), returning(True)),
    "is_current_stream_capturing": returning(False),
    "utilization": returning(0),
    "stream": _doing_nothing,
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state() for _ in GPU_INDICES],
}
NVTX_ANSWERS: dict[str, Callable[..., Any]] = {
    "range_push": returning(0),
    "range_pop": returning(0),
    "mark": returning(None),
    "range": _doing_nothing,
}


def memory_queries(
    held: Callable[..., int], peak: Callable[..., int], reset_peak: Callable[..., None]
) -> dict[str, Callable[..., Any]]:
    """Return torch's functions about a GPU's memory, by name. Each of the arguments may be given a device."""

    def stats(device: Any = None) -> dict[str, int]:
        values = defaultdict(int)
        for kind in ("allocated_bytes", "reserved_bytes", "active_bytes"):
            values[f"{kind}.all.current"] = held(device)
            values[f"{kind}.all.peak"] = peak(device)
        return values

    queries: dict[str, Callable[..., Any]] = {
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": returning(None),
        "memory_stats": stats,
        "mem_get_info": lambda device=None: (TOTAL_MEMORY - held(device), TOTAL_MEMORY),
        "memory_summary": lambda device=None, abbreviated=False: f"{GPU_NAME}: {held(device)} bytes allocated",
    }
    for kind in ("allocated", "reserved", "cached"):
        queries |= {f"memory_{kind}": held, f"max_memory_{kind}": peak, f"reset_max_memory_{kind}": reset_peak}
    return queries


class Event:
    """The CPU finishes each operation before the next, so an event only has to note the time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.time - self.time)

    query = returning(True)
    wait = synchronize = returning(None)


class Stream(nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.device = OWN_GPU

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = returning(True)
    wait_stream = wait_event = synchronize = returning(None)


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class Generator(torch.Generator, metaclass=_GeneratorType):
    """A CPU generator that reports the device it was asked to be on."""

    _device: torch.device

    def __new__(cls, device: Any = "cpu") -> Any:
        if parse_device(device).type != "cuda":
            return torch._C.Generator()
        generator = super().__new__(cls)
        generator._device = parse_device(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device


def cuda_tensor_types() -> dict[str, Any]:
    """Return replacements for torch.cuda.FloatTensor and its like, by name."""
    return {f"{prefix}Tensor": _cuda_tensor_type(f"{prefix}Tensor") for prefix in TENSOR_TYPES}


def _cuda_tensor_type(name: str) -> type:
    cpu_type = getattr(torch, name)

    class CudaTensorType(type):
        def __call__(cls, *args: Any, device: Any = None) -> Tensor:
            return cpu_type(*args).cuda(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, cpu_type) and is_on_gpu(value)

    return CudaTensorType(name, (), {"__module__": "torch.cuda", "dtype": cpu_type.dtype, "is_cuda": True})
