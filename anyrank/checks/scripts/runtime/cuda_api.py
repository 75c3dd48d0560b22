"""`torch.cuda` and its neighbours, as a machine with two GPUs would answer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from anyrank.checks.cuda_answers import (
    CARD,
    FIXED_ANSWERS,
    NVTX_ANSWERS,
    Event,
    Generator,
    Stream,
    cuda_tensor_types,
    memory_queries,
)
from anyrank.checks.devices import OWN_GPU, Placement, asking_frame, module_of, parse_device, set_placement
from anyrank.checks.patching import replace, returning, wrap
from anyrank.checks.scripts.records import GPU_COUNT
from anyrank.trainers.locations import user_location

from . import memory
from .gpus import gpus
from .recorder import recorder
from .second_gpu import second_gpu

# The rest of torch is told that there is no GPU, since it would go on to call into CUDA.
TORCH_MODULES_THAT_SEE_GPUS = ("torch.nn.parallel", "torch._utils", "torch.distributed.algorithms")


def install() -> None:
    for module in (torch.cuda, torch.accelerator):
        _pretend_devices(module)
        _pretend_memory(module)
    replace(torch.cuda, **FIXED_ANSWERS, **cuda_tensor_types())
    replace(torch.cuda, Stream=DeviceStream, Event=Event, default_stream=_get_stream)
    replace(torch.cuda, device=DeviceContext, device_of=lambda tensor: DeviceContext(tensor.get_device()))
    replace(torch.cuda.nvtx, **NVTX_ANSWERS)
    replace(torch.cuda.amp.common, amp_definitely_not_available=returning(False))
    replace(torch.backends.mps, is_available=returning(False))
    replace(torch, Generator=Generator)
    replace(Tensor, record_stream=returning(None))

    wrap(torch, "from_numpy", _make_on_cpu)
    wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    replace(torch, set_default_device=_set_default_device)
    wrap(torch.amp.autocast, "__enter__", _noting("autocast"))
    wrap(torch.amp.GradScaler, "scale", _noting("GradScaler"))


def _pretend_devices(module: Any) -> None:
    replace(
        module,
        is_available=lambda: _count_devices() > 0,
        device_count=_count_devices,
        is_initialized=lambda: _count_devices() > 0 and gpus.is_started,
        init=_start_cuda,
        synchronize=_start_cuda,
        current_device=_current_device,
        current_device_index=_current_device,
        current_accelerator=lambda *args, **kwargs: torch.device("cuda") if _count_devices() else None,
        set_device=_set_device,
        set_device_index=_set_device,
        set_device_idx=_set_device,
        current_stream=_get_stream,
        **{name: _after_starting_cuda(answer) for name, answer in CARD.items()},
    )


def _pretend_memory(module: Any) -> None:
    def held(device: Any = None) -> int:
        return memory.bytes_held[gpus.machine_index(_index_of(device))]

    def peak(device: Any = None) -> int:
        return memory.recent_peak[gpus.machine_index(_index_of(device))]

    def reset_peak(device: Any = None) -> None:
        memory.recent_peak[gpus.machine_index(_index_of(device))] = held(device)

    replace(module, **memory_queries(held, peak, reset_peak))


def _count_devices() -> int:
    asker = module_of(asking_frame())
    if asker.partition(".")[0] == "torch" and not asker.startswith(TORCH_MODULES_THAT_SEE_GPUS):
        return 0
    return min(len(gpus.visible), GPU_COUNT)


def _index_of(device: Any) -> int:
    index = None if device is None else parse_device(device).index
    return gpus.current if index in (None, OWN_GPU.index) else index or 0


def _start_cuda(device: Any = None) -> None:
    gpus.use_cuda(Placement(_index_of(device), user_location()))


def _after_starting_cuda(answer: Any) -> Callable[..., Any]:
    def query(device: Any = None) -> Any:
        _start_cuda(device)
        return answer

    return query


def _current_device() -> int:
    _start_cuda()
    return OWN_GPU.index if second_gpu.hides_number(gpus.current) else gpus.current


def _set_device(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        _start_cuda(device)
        gpus.selected = _index_of(device)


class DeviceContext:
    """Stands in for `torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        is_no_gpu = isinstance(device, int) and device < 0
        self.idx = gpus.current if is_no_gpu else _index_of(device)
        self._context: AbstractContextManager[None] = nullcontext()

    def __enter__(self) -> None:
        self._context = gpus.selecting(self.idx)
        self._context.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(None, None, None)


class DeviceStream(Stream):
    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.device = torch.device("cuda", _index_of(device))


def _get_stream(device: Any = None) -> Stream:
    return DeviceStream(device)


def _make_on_cpu(real: Any, array: Any) -> Tensor:
    tensor = real(array)
    set_placement(tensor, Placement(origin=user_location()))
    return tensor


def _set_default_device(device: Any) -> None:
    is_gpu = device is not None and parse_device(device).type == "cuda"
    gpus.default_device = parse_device(device) if is_gpu else None
    if is_gpu:
        gpus.default_location = user_location()
        recorder.findings.report("global-default", gpus.default_location, is_error=False)


def _set_default_tensor_type(real: Any, t: Any) -> None:
    name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
    real(name.replace(".cuda", ""))
    _set_default_device("cuda" if "cuda" in name else None)


def _noting(tool: str) -> Callable[..., Any]:
    def note_and_call(real: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._enabled:
            recorder.record.tools.add(tool)
        return real(self, *args, **kwargs)

    return note_and_call
