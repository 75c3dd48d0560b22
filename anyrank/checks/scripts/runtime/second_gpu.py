"""What would break if the model of a one-GPU script ran on a second GPU.

Parameters, buffers and inputs would move with the model, and so would whatever takes its device from them. Two kinds of
tensor would stay behind: one that the model keeps in a plain attribute, and one for which it names a GPU by number. To
tell `device="cuda:0"` from `device=x.device`, a tensor inside the model reports a device that nobody would hard-code.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from anyrank.checks.pretend.attributes import held_by, plain_attributes
from anyrank.checks.pretend.devices import Placement, asking_frame, module_of, placement_of, set_placement, storage_of
from anyrank.scripts.patching import wrap
from anyrank.trainers.locations import LIBRARY_PATHS, SourceLocation, is_user_frame, recipe_frames, user_location

from .memory import made_at
from .recorder import recorder


class SecondGPU:
    def __init__(self) -> None:
        self.gpu_of_model = 0
        self.outermost_module: nn.Module | None = None  # The module whose forward the training loop has called.

    def install(self) -> None:
        wrap(nn.Module, "_call_impl", self._call_module)
        for name in ("to", "cuda"):
            wrap(nn.Module, name, self._move_module)

    @property
    def applies(self) -> bool:
        """Whether the script has used only one GPU and one process so far."""
        record = recorder.record
        return record.rank is None and len(record.peak_bytes) <= 1

    def hides_number(self, gpu: int) -> bool:
        """Whether a tensor on `gpu` should answer with the device that stands for the model's GPU."""
        self.gpu_of_model = gpu
        return self.is_named_inside_model()

    def is_named_inside_model(self) -> bool:
        return self.applies and not module_of(asking_frame()).startswith("torch.") and self._is_inside_model()

    def check_operands(self, placements: list[Placement]) -> None:
        left_behind = [placement for placement in placements if placement.stays_behind]
        if 0 < len(left_behind) < len(placements) and self.applies and self._is_inside_model():
            for placement in left_behind:
                recorder.findings.report("tied-to-one-gpu", placement.origin, user_location(), **placement.details())

    def _is_inside_model(self) -> bool:
        """A loss module does not count, since it would stay on the first GPU itself. It has no parameters."""
        modules = [self.outermost_module] if self.outermost_module is not None else _modules_with_running_methods()
        return any(next(module.parameters(), None) is not None for module in modules)

    def _call_module(self, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.outermost_module is not None:
            return real(module, *args, **kwargs)

        for tensor in held_by((args, kwargs), Tensor):  # The inputs would be moved to the model's GPU.
            placement = placement_of(tensor)
            if placement and placement.stays_behind and not placement.attribute:
                set_placement(tensor, placement._replace(stays_behind=False))
        self.outermost_module = module
        try:
            return real(module, *args, **kwargs)
        finally:
            self.outermost_module = None

    def _move_module(self, real: Any, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        real(module, *args, **kwargs)
        for tensor in [*module.parameters(), *module.buffers()]:
            placement = placement_of(tensor)
            if placement:
                set_placement(tensor, placement._replace(attribute=None, stays_behind=False))
        if self.outermost_module is None:
            mark_unregistered_tensors(module, stays_behind=self.applies)
        return module


def mark_unregistered_tensors(model: nn.Module, *, stays_behind: bool = False) -> None:
    """Put names on the tensors that a model uses but does not own, so that a finding can say which one is meant."""
    registered = {id(storage_of(tensor)) for tensor in [*model.parameters(), *model.buffers()]}
    values = {str(attribute): value for attribute, value in plain_attributes(model).items()}
    for name, value in (_globals_used_by(model) | values).items():
        for tensor in held_by(value, Tensor):
            placement = placement_of(tensor) or Placement()
            if id(storage_of(tensor)) not in registered and tensor.grad_fn is None:
                origin = made_at(tensor) or placement.origin
                set_placement(tensor, Placement(placement.gpu, origin, name, stays_behind and placement.on_gpu))


def _globals_used_by(model: nn.Module) -> dict[str, Any]:
    values = {}
    for module_class in {type(module) for module in model.modules()}:
        forward = inspect.unwrap(module_class.forward)
        if inspect.isfunction(forward) and not forward.__code__.co_filename.startswith(LIBRARY_PATHS):
            for name, value in inspect.getclosurevars(forward).globals.items():
                values[f"the global `{name}`"] = value
    return values


def _modules_with_running_methods() -> Iterator[nn.Module]:
    for frame in recipe_frames():
        module = module_that_runs(frame)
        if module is not None:
            yield module


def location_outside_model() -> SourceLocation | None:
    """Return the line of the training loop that has called the model, or whichever of its methods is running."""
    location = None
    for frame in filter(is_user_frame, recipe_frames()):
        if module_that_runs(frame) is not None:
            location = None
        elif location is None:
            location = SourceLocation(frame.f_code.co_filename, frame.f_lineno)
    return location


def module_that_runs(frame: FrameType) -> nn.Module | None:
    """Return `self` if the frame runs a method of one of the user's modules, other than its constructor."""
    code = frame.f_code
    if code.co_varnames[:1] != ("self",) or code.co_name == "__init__" or not is_user_frame(frame):
        return None
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, nn.Module) and "_modules" in vars(owner) else None


second_gpu = SecondGPU()
