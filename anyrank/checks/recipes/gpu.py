"""The pretend GPU of a recipe. `torch.cuda` tells its code that there are GPUs, and tells libraries the truth."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from anyrank.trainers.locations import SourceLocation, attribute_location, is_recipe_call, is_user_frame, user_location

from ..findings import Findings
from ..pretend.attributes import held_by, plain_attributes
from ..pretend.cuda import pretend_cuda
from ..pretend.devices import (
    OWN_GPU,
    Placement,
    PretendGPUs,
    asking_frame,
    calling_frame,
    parse_device,
    placement_of,
    set_placement,
)


class RecipeGPU(PretendGPUs):
    """A recipe has one GPU, which is its process's own. Naming any other is a fault."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self.is_started = True
        self.used_attributes: set[str] = set()
        self.unregistered: dict[Tensor, tuple[SourceLocation | None, str]] = {}  # The line and attribute of each.

    @contextmanager
    def installed(self) -> Iterator[None]:
        with pretend_cuda(self) as patches, patch.dict(os.environ, LOCAL_RANK=str(OWN_GPU.index)):
            # CPU tensors ignore CUDA's autocast, but the flag shows where the code turns it off.
            patches.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
            torch.set_autocast_enabled("cuda", True)
            with self:
                yield

    def pretends_to(self, caller: FrameType) -> bool:
        return is_user_frame(caller)

    @property
    def current(self) -> int:
        return OWN_GPU.index

    def count(self) -> int:
        return OWN_GPU.index + 1

    def select(self, gpu: int) -> None:
        self.place(gpu)

    def selecting(self, gpu: int) -> AbstractContextManager[None]:
        if is_user_frame(asking_frame()):
            self.place(gpu)
        return nullcontext()

    def set_default(self, device: torch.device | None) -> None:
        if device:
            self.findings.report("global-default", user_location())

    def place_loaded(self, storage: Any, device: torch.device) -> Placement:
        if device.index in (None, OWN_GPU.index):
            return self.place(device)
        self.findings.report("loaded-onto-gpu", user_location(), device=device)
        return self.place(OWN_GPU)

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

        if not self.is_loading_data:
            super().before_operation(name, tensors)
        elif placements:
            self._check_data_loading(placements[0])

    def _check_data_loading(self, placement: Placement) -> None:
        if self.is_loading_data and placement.on_gpu:
            self.findings.report("data-on-gpu", placement.origin or user_location())


def _is_in_recipe_function() -> bool:
    """The loop's own snapshots also touch every tensor that a model holds."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(is_recipe_call(code.co_filename, code.co_name) for code in codes)


def inspect_attributes(model: nn.Module, gpu: RecipeGPU) -> dict[str, SourceLocation]:
    """Report the attributes that are surely wrong.

    A tensor on the CPU is no fault if the model moves it when it uses it. Such attributes are marked, and returned
    with the lines that assign them. Nor is a module that never runs, so `gpu` reports a module when it does.
    """
    registered = {*model.modules(), *model.parameters(), *model.buffers()}
    on_cpu = {}
    for attribute, value in plain_attributes(model).items():
        name = str(attribute)
        assigned_at = attribute_location(attribute.module, attribute.name, in_constructor=True)
        for item in held_by(value, Tensor | nn.Module, depth=4):
            tensors = [*item.parameters(), *item.buffers()] if isinstance(item, nn.Module) else [item]
            if item in registered or not tensors:
                continue
            placement = placement_of(tensors[0]) or Placement()
            location = assigned_at or placement.origin
            if isinstance(item, nn.Module | nn.Parameter):
                for tensor in set(tensors) - registered:
                    gpu.unregistered[tensor] = (location, name)
                    tensor.data = tensor.data.to(OWN_GPU)  # Otherwise each use would report this fault again.
            elif placement.on_gpu:
                gpu.findings.report("attribute-on-gpu", location, attribute=name)
            elif item.dim():
                set_placement(item, Placement(origin=location, attribute=name))
                if assigned_at:
                    on_cpu[name] = assigned_at
    return on_cpu
