"""The pretend GPU of a recipe. `torch.cuda` tells its code that there are GPUs, and tells libraries the truth."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from anyrank.trainers.locations import SourceLocation, is_recipe_call, is_user_frame, user_location

from .cuda_answers import CARD, FIXED_ANSWERS, NVTX_ANSWERS, Event, Generator, Stream, cuda_tensor_types, memory_queries
from .devices import OWN_GPU, Placement, PretendGPUs, calling_frame, parse_device, placement_of, set_placement
from .findings import Findings
from .patching import returning


class RecipeGPU(PretendGPUs):
    """A recipe has one GPU, which is its process's own. Naming any other is a fault."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self.used_attributes: set[str] = set()
        self.unregistered: dict[Tensor, tuple[SourceLocation | None, str]] = {}  # The line and attribute of each.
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
                self.findings.report("named-device", user_location())
        elif device.index != OWN_GPU.index:
            self.findings.report("hard-coded-device", user_location(), device=device)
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
        for tensor in tensors:
            if tensor in self.unregistered and _is_in_recipe_function():
                location, attribute = self.unregistered[tensor]
                self.findings.report("unregistered-module", location, attribute=attribute)

        if not self._is_loading_data:
            super().before_operation(name, tensors)
        elif placements:
            self._check_data_loading(placements[0])

    def _check_data_loading(self, placement: Placement) -> None:
        if self._is_loading_data and placement.on_gpu:
            self.findings.report("data-on-gpu", placement.origin or user_location())


def _is_in_recipe_function() -> bool:
    """The loop's own snapshots also touch every tensor that a model holds."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(is_recipe_call(code.co_filename, code.co_name) for code in codes)


@contextmanager
def pretend_cuda(gpu: RecipeGPU) -> Iterator[None]:
    with ExitStack() as stack:
        for module, replacements in _replacements(gpu).items():
            for name in replacements.keys() & dir(module):
                dispatch = _only_for_user_code(replacements[name], real=getattr(module, name))
                stack.enter_context(patch.object(module, name, dispatch))
        stack.enter_context(patch.multiple(torch.cuda, Event=Event, Stream=Stream, **cuda_tensor_types()))
        stack.enter_context(patch.multiple(torch.cuda.device, **_selecting_a_device(gpu)))
        stack.enter_context(patch.object(torch, "Generator", Generator))
        stack.enter_context(patch.object(Tensor, "record_stream", returning(None)))
        stack.enter_context(patch("torch.serialization.default_restore_location", _storage_restorer(gpu)))
        stack.enter_context(patch.dict(os.environ, LOCAL_RANK=str(OWN_GPU.index)))
        # transformers would otherwise look for CUDA kernels on the Hub, which a pretend GPU cannot run.
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))

        # CPU tensors ignore CUDA's autocast, but the flag shows where the code turns it off.
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", True)
        with gpu:
            yield


def _replacements(gpu: RecipeGPU) -> dict[ModuleType, dict[str, Callable[..., Any]]]:
    real_load = torch.load
    real_from_numpy = torch.from_numpy

    def set_default(value: Any) -> None:
        if "cuda" in str(value) or isinstance(value, int):
            gpu.findings.report("global-default", user_location())

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, str | torch.device):
            gpu.place(map_location)
            map_location = "cpu"
        return real_load(file, map_location, *args, **kwargs)

    def from_numpy(array: Any) -> Tensor:
        tensor = real_from_numpy(array)
        set_placement(tensor, Placement(origin=user_location()))
        return tensor

    devices: dict[str, Callable[..., Any]] = {
        **FIXED_ANSWERS,
        **{name: returning(answer) for name, answer in CARD.items()},
        **memory_queries(held=returning(0), peak=returning(0), reset_peak=returning(None)),
        **dict.fromkeys(("is_available", "is_initialized"), returning(True)),
        **dict.fromkeys(("init", "synchronize"), returning(None)),
        **dict.fromkeys(("current_device", "current_device_index"), returning(OWN_GPU.index)),
        **dict.fromkeys(("set_device", "set_device_index"), gpu.place),
        **dict.fromkeys(("current_stream", "default_stream"), Stream),
        "device_count": returning(OWN_GPU.index + 1),
        "current_accelerator": returning(torch.device("cuda")),
    }
    return {
        torch: {
            "set_default_device": set_default,
            "set_default_tensor_type": set_default,
            "load": load,
            "from_numpy": from_numpy,
        },
        torch.cuda: devices,
        torch.accelerator: devices,
        torch.cuda.nvtx: NVTX_ANSWERS,
    }


def _selecting_a_device(gpu: RecipeGPU) -> dict[str, Any]:
    """Return replacements for the methods of the context `torch.cuda.device`."""

    def enter(context: Any) -> None:
        if context.idx >= 0 and is_user_frame(sys._getframe(1)):
            gpu.place(context.idx)

    return {"__enter__": enter, "__exit__": returning(False)}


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
            gpu.findings.report("loaded-onto-gpu", user_location(), device=device)
        storage.pretend_placement = Placement(OWN_GPU.index, user_location())
        return storage

    return restore


def _only_for_user_code(replacement: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = replacement if is_user_frame(sys._getframe(1)) else real
        return function(*args, **kwargs)

    return dispatch
