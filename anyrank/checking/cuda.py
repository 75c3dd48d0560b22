"""Making `torch.cuda` tell a recipe's code that there are GPUs. Libraries are still told the truth."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from anyrank.trainers.findings import is_user_frame, user_location

from .devices import OWN_GPU, Placement, PretendGPU, set_placement

TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@contextmanager
def pretend_cuda(gpu: PretendGPU) -> Iterator[None]:
    with ExitStack() as stack:
        for name, replacement in _replacements(gpu).items():
            stack.enter_context(patch(name, _only_for_user_code(replacement, real=pkgutil.resolve_name(name))))
        for prefix in TENSOR_TYPES:
            stack.enter_context(patch.object(torch.cuda, f"{prefix}Tensor", _cuda_tensor_type(f"{prefix}Tensor")))
        stack.enter_context(patch("torch.serialization.default_restore_location", _storage_restorer(gpu)))
        stack.enter_context(patch.dict(os.environ, LOCAL_RANK=str(OWN_GPU.index)))
        # transformers would otherwise look for CUDA kernels on the Hub, which a pretend GPU cannot run.
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))

        # CPU tensors ignore CUDA's autocast, but the flag shows where the code turns it off.
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", True)
        with gpu:
            yield


def _replacements(gpu: PretendGPU) -> dict[str, Callable[..., Any]]:
    real_load = torch.load
    real_from_numpy = torch.from_numpy

    def set_default(value: Any) -> None:
        if "cuda" in str(value) or isinstance(value, int):
            gpu.faults.global_default(user_location())

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, str | torch.device):
            gpu.check_device(map_location)
            map_location = "cpu"
        return real_load(file, map_location, *args, **kwargs)

    def from_numpy(array: Any) -> Tensor:
        tensor = real_from_numpy(array)
        set_placement(tensor, Placement(origin=user_location()))
        return tensor

    return {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: OWN_GPU.index + 1,
        "torch.cuda.current_device": lambda: OWN_GPU.index,
        "torch.cuda.set_device": gpu.check_device,
        "torch.cuda.get_device_name": lambda *_: "a pretend GPU",
        "torch.cuda.synchronize": lambda *_: None,
        "torch.accelerator.is_available": lambda: True,
        "torch.accelerator.current_accelerator": lambda *_, **__: torch.device("cuda"),
        "torch.set_default_device": set_default,
        "torch.set_default_tensor_type": set_default,
        "torch.load": load,
        "torch.from_numpy": from_numpy,
    }


def _storage_restorer(gpu: PretendGPU) -> Callable[[Any, str], Any]:
    """Return a replacement for the function with which `torch.load` puts each storage on its device.

    That device is the one it was saved from, unless `map_location` has chosen another. Libraries get the replacement
    too, since they load files on behalf of the user's code.
    """
    real_restore = torch.serialization.default_restore_location

    def restore(storage: Any, device_name: str) -> Any:
        if not str(device_name).startswith("cuda"):
            return real_restore(storage, device_name)
        device = torch.device(device_name)
        if device.index not in (None, OWN_GPU.index):
            gpu.faults.loaded_onto(user_location(), device)
        storage.pretend_placement = Placement(on_gpu=True, origin=user_location())
        return storage

    return restore


def _only_for_user_code(replacement: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = replacement if is_user_frame(sys._getframe(1)) else real
        return function(*args, **kwargs)

    return dispatch


def _cuda_tensor_type(name: str) -> type:
    """Return a replacement for a class such as torch.cuda.FloatTensor."""

    def construct(_cls: type, *args: Any) -> Tensor:
        return getattr(torch, name)(*args).cuda()

    return type(name, (), {"__new__": construct, "__module__": "torch.cuda"})
