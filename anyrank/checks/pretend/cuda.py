"""`torch.cuda` and its neighbours, as a machine with GPUs would answer. A `PretendGPUs` says which there are."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from anyrank.scripts.patching import caller_of_wrapped, replace, returning, wrap
from anyrank.trainers.locations import user_location

from .devices import OWN_GPU, Placement, PretendGPUs, is_on_gpu, parse_device, set_placement
from .nvidia_smi import GPU_INDICES, GPU_NAME, MEBIBYTES

Answers = dict[str, Callable[..., Any]]  # Functions by their name.

TOTAL_MEMORY = MEBIBYTES * 2**20
CARD = {
    "get_device_name": GPU_NAME,
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(
        name=GPU_NAME, total_memory=TOTAL_MEMORY, major=8, minor=0, multi_processor_count=108
    ),
}
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
DO_NOTHING = (
    *("empty_cache", "ipc_collect", "set_per_process_memory_fraction", "set_stream", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    "reset_accumulated_memory_stats",
)


def pretend_cuda(gpus: PretendGPUs) -> ExitStack:
    """Patch torch, and return a context at whose end it is as before. Enter `gpus` too, to follow the tensors."""
    patches = ExitStack()
    for module, answers in _answers_by_module(gpus).items():
        for name in answers.keys() & dir(module):
            patches.push(wrap(module, name, partial(_answer, gpus, answers[name])))

    # These are the same for every caller. Libraries make streams and load files on behalf of the user's code.
    patches.push(replace(torch.cuda, Event=Event, **_classes_with_a_device(gpus), **_cuda_tensor_types()))
    patches.push(replace(torch, Generator=Generator))
    patches.push(replace(Tensor, record_stream=returning(None)))
    patches.push(wrap(torch.serialization, "default_restore_location", partial(_restore_storage, gpus)))

    # transformers would otherwise look for CUDA kernels on the Hub, which a pretend GPU cannot run.
    patches.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
    patches.callback(torch.set_default_dtype, torch.get_default_dtype())
    return patches


def _answer(gpus: PretendGPUs, answer: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = answer if gpus.pretends_to(caller_of_wrapped()) else real
    return function(*args, **kwargs)


def _answers_by_module(gpus: PretendGPUs) -> dict[ModuleType, Answers]:
    answers = _fixed_answers() | _device_answers(gpus) | _memory_answers(gpus)
    ranges = {"range_push": returning(0), "range_pop": returning(0), "mark": returning(None), "range": _doing_nothing}
    return {
        torch: _placing_answers(gpus),
        torch.cuda: answers,
        torch.accelerator: answers,
        torch.cuda.nvtx: ranges,
        torch.cuda.amp.common: {"amp_definitely_not_available": returning(False)},
        torch.backends.mps: {"is_available": returning(False)},
    }


def _fixed_answers() -> Answers:
    return {
        **dict.fromkeys(DO_NOTHING, returning(None)),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), returning(True)),
        "is_current_stream_capturing": returning(False),
        "utilization": returning(0),
        "stream": _doing_nothing,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state() for _ in GPU_INDICES],
    }


def _device_answers(gpus: PretendGPUs) -> Answers:
    """As in the real CUDA, most of these start it."""

    def start(device: Any = None) -> None:
        gpus.use_cuda(Placement(_index_of(gpus, device), user_location()))

    def describe_card(answer: Any, device: Any = None) -> Any:
        start(device)
        return answer

    def current_device() -> int:
        start()
        return gpus.device_of(Placement(gpus.current)).index

    def set_device(device: Any) -> None:
        if not _is_no_gpu(device):
            start(device)
            gpus.select(_index_of(gpus, device))

    return {
        "device_count": gpus.count,
        "is_available": lambda: gpus.count() > 0,
        "is_initialized": lambda: gpus.count() > 0 and gpus.is_started,
        "current_accelerator": lambda *args, **kwargs: torch.device("cuda") if gpus.count() else None,
        **{name: partial(describe_card, answer) for name, answer in CARD.items()},
        **dict.fromkeys(("init", "synchronize"), start),
        **dict.fromkeys(("current_device", "current_device_index"), current_device),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: torch.cuda.Stream(device)),
    }


def _memory_answers(gpus: PretendGPUs) -> Answers:
    def held(device: Any = None) -> int:
        return gpus.bytes_held[gpus.machine_index(_index_of(gpus, device))]

    def peak(device: Any = None) -> int:
        return gpus.recent_peak[gpus.machine_index(_index_of(gpus, device))]

    def reset_peak(device: Any = None) -> None:
        gpus.recent_peak[gpus.machine_index(_index_of(gpus, device))] = held(device)

    def stats(device: Any = None) -> dict[str, int]:
        values = defaultdict(int)
        for kind in ("allocated_bytes", "reserved_bytes", "active_bytes"):
            values[f"{kind}.all.current"] = held(device)
            values[f"{kind}.all.peak"] = peak(device)
        return values

    answers: Answers = {
        "reset_peak_memory_stats": reset_peak,
        "memory_stats": stats,
        "mem_get_info": lambda device=None: (TOTAL_MEMORY - held(device), TOTAL_MEMORY),
        "memory_summary": lambda device=None, abbreviated=False: f"{GPU_NAME}: {held(device)} bytes allocated",
    }
    for kind in ("allocated", "reserved", "cached"):
        answers |= {f"memory_{kind}": held, f"max_memory_{kind}": peak, f"reset_max_memory_{kind}": reset_peak}
    return answers


def _placing_answers(gpus: PretendGPUs) -> Answers:
    """These functions of torch decide where tensors are, and do not pass through a `TorchFunctionMode`."""
    real_from_numpy = torch.from_numpy
    real_set_default_tensor_type = torch.set_default_tensor_type

    def from_numpy(array: Any) -> Tensor:
        tensor = real_from_numpy(array)
        set_placement(tensor, Placement(origin=user_location()))
        return tensor

    def set_default_device(device: Any) -> None:
        is_gpu = device is not None and parse_device(device).type == "cuda"
        gpus.set_default(parse_device(device) if is_gpu else None)

    def set_default_tensor_type(t: Any) -> None:
        name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
        real_set_default_tensor_type(name.replace(".cuda", ""))
        set_default_device("cuda" if "cuda" in name else None)

    return {function.__name__: function for function in (from_numpy, set_default_device, set_default_tensor_type)}


def _restore_storage(gpus: PretendGPUs, real: Any, storage: Any, location: Any) -> Any:
    """`torch.load` puts each storage on the device it was saved from, unless `map_location` has chosen another."""
    device = parse_device(location)
    if device.type == "cuda":
        storage.pretend_placement = gpus.place_loaded(storage, device)
    else:
        storage = real(storage, location)
        storage.pretend_placement = gpus.place(device)
    return storage


def _index_of(gpus: PretendGPUs, device: Any) -> int:
    index = None if device is None or _is_no_gpu(device) else parse_device(device).index
    return gpus.current if index is None or index == OWN_GPU.index else index


def _is_no_gpu(device: Any) -> bool:
    return isinstance(device, int) and device < 0


@contextmanager
def _doing_nothing(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Unlike `nullcontext`, this also serves as a decorator."""
    yield


def _classes_with_a_device(gpus: PretendGPUs) -> dict[str, Any]:
    class DeviceContext(ExitStack):
        def __init__(self, device: Any) -> None:
            super().__init__()
            self.idx = _index_of(gpus, device)

        def __enter__(self) -> Any:
            self.enter_context(gpus.selecting(self.idx))

    class Stream(nullcontext[None]):
        def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            self.device = torch.device("cuda", _index_of(gpus, device))

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record()
            return event

        query = returning(True)
        wait_stream = wait_event = synchronize = returning(None)

    return {"Stream": Stream, "device": DeviceContext, "device_of": lambda tensor: DeviceContext(tensor.get_device())}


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


def _cuda_tensor_types() -> dict[str, Any]:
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
