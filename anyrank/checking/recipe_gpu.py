"""The pretend GPU of a recipe. `torch.cuda` tells its code that there are GPUs, and tells libraries the truth."""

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

from .devices import (
    OWN_GPU,
    Placement,
    PretendGPUs,
    calling_frame,
    is_on_gpu,
    parse_device,
    placement_of,
    set_placement,
)
from .faults import Faults

TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class RecipeGPU(PretendGPUs):
    """A recipe has one GPU, which is its process's own. Naming any other is a fault."""

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.used_attributes: set[str] = set()
        self._is_loading_data = False

    @contextmanager
    def loading_data(self) -> Iterator[None]:
        """Run datasets and collate functions inside this context. They must not touch a GPU at all."""
        self._is_loading_data = True
        try:
            yield
        finally:
            self._is_loading_data = False

    def place(self, device: Any) -> Placement:
        device = parse_device(device)
        if device.type != "cuda":
            return Placement(origin=user_location())
        if device.index is None:
            if is_user_frame(calling_frame()):
                self.faults.bare_cuda(user_location())
        elif device.index != OWN_GPU.index:
            self.faults.hard_coded(user_location(), device)
        return Placement(OWN_GPU.index, user_location())

    def gradient_placement(self) -> Placement:
        return Placement(OWN_GPU.index)

    def device_of(self, placement: Placement) -> torch.device:
        return OWN_GPU

    def mark(self, tensor: Tensor, placement: Placement) -> None:
        super().mark(tensor, placement)
        self._check_data_loading(placement)

    def before_operation(self, name: str, tensors: list[Tensor]) -> None:
        placements = list(filter(None, map(placement_of, tensors)))
        attributes = {placement.attribute for placement in placements if placement.attribute}
        if attributes and is_user_frame(calling_frame()):
            self.used_attributes |= attributes

        if not self._is_loading_data:
            super().before_operation(name, tensors)
        elif placements:
            self._check_data_loading(placements[0])

    def _check_data_loading(self, placement: Placement) -> None:
        if self._is_loading_data and placement.on_gpu:
            self.faults.loads_on_gpu(placement.origin or user_location())


@contextmanager
def pretend_cuda(gpu: RecipeGPU) -> Iterator[None]:
    with ExitStack() as stack:
        for name, replacement in _replacements(gpu).items():
            stack.enter_context(patch(name, _only_for_user_code(replacement, real=pkgutil.resolve_name(name))))
        stack.enter_context(patch.multiple(torch.cuda, **cuda_tensor_types()))
        stack.enter_context(patch("torch.serialization.default_restore_location", _storage_restorer(gpu)))
        stack.enter_context(patch.dict(os.environ, LOCAL_RANK=str(OWN_GPU.index)))
        # transformers would otherwise look for CUDA kernels on the Hub, which a pretend GPU cannot run.
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))

        # CPU tensors ignore CUDA's autocast, but the flag shows where the code turns it off.
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", True)
        with gpu:
            yield


def _replacements(gpu: RecipeGPU) -> dict[str, Callable[..., Any]]:
    real_load = torch.load
    real_from_numpy = torch.from_numpy

    def set_default(value: Any) -> None:
        if "cuda" in str(value) or isinstance(value, int):
            gpu.faults.global_default(user_location())

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, str | torch.device):
            gpu.place(map_location)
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
        "torch.cuda.set_device": gpu.place,
        "torch.cuda.get_device_name": lambda *_: "a pretend GPU",
        "torch.cuda.synchronize": lambda *_: None,
        "torch.accelerator.is_available": lambda: True,
        "torch.accelerator.current_accelerator": lambda *_, **__: torch.device("cuda"),
        "torch.set_default_device": set_default,
        "torch.set_default_tensor_type": set_default,
        "torch.load": load,
        "torch.from_numpy": from_numpy,
    }


def _storage_restorer(gpu: RecipeGPU) -> Callable[[Any, str], Any]:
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
        storage.pretend_placement = Placement(OWN_GPU.index, user_location())
        return storage

    return restore


def _only_for_user_code(replacement: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = replacement if is_user_frame(sys._getframe(1)) else real
        return function(*args, **kwargs)

    return dispatch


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
