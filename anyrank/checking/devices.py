"""A pretend GPU. Its tensors are real CPU tensors, each marked with where it would be and which line put it there.

The meta device and fake tensors would not do: they hold no values, and so fail at any branch that depends on data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from anyrank.trainers.findings import SourceLocation, is_user_frame, recipe_frames, user_location

from .faults import Faults

OWN_GPU = torch.device("cuda", 63)  # Nobody hard-codes this number.
CPU = torch.device("cpu")

MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type, Tensor.type_as)
# CUDA lets these take their other tensors from any device, and the result follows the first.
MIXED_DEVICES_ALLOWED = {
    *("copy_", "expand_as", "view_as", "reshape_as", "is_same_size", "tensor_split", "new_tensor", "ctc_loss"),
    *("__set__", "_has_compatible_shallow_copy_type", "grad"),
}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}  # Their lengths stay on the CPU.
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}

# What a tensor answers when it is asked where it is.
ANSWERS_ON_CPU = {"device": CPU, "is_cuda": False, "is_cpu": True, "get_device": -1}
ANSWERS_ON_GPU = {"device": OWN_GPU, "is_cuda": True, "is_cpu": False, "get_device": OWN_GPU.index}


class Placement(NamedTuple):
    on_gpu: bool = False
    origin: SourceLocation | None = None
    attribute: str | None = None  # The plain attribute that holds the tensor, or from which it was computed.


def placement_of(tensor: Tensor) -> Placement | None:
    return getattr(_storage(tensor), "pretend_placement", None)


def set_placement(tensor: Tensor, placement: Placement) -> None:
    _storage(tensor).pretend_placement = placement


def is_on_gpu(tensor: Tensor) -> bool:
    placement = placement_of(tensor)
    return placement is not None and placement.on_gpu


class PretendGPU(TorchFunctionMode):
    """Notes each fault and carries on, so that one run finds them all."""

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.used_attributes: set[str] = set()
        self._is_loading_data = False
        self._in_backward = False

    @contextmanager
    def loading_data(self) -> Iterator[None]:
        """Run datasets and collate functions inside this context. They must not touch a GPU at all."""
        self._is_loading_data = True
        try:
            yield
        finally:
            self._is_loading_data = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if self._in_backward:  # The autograd engine makes gradients out of this mode's sight.
            for tensor in tensors:
                set_placement(tensor, placement_of(tensor) or Placement(on_gpu=True))

        question = function.__self__.__name__ if name == "__get__" else name
        if name in ("__get__", "get_device") and question in ANSWERS_ON_GPU and is_on_gpu(args[0]):
            return _answer(question)
        if function is Tensor.backward:
            return self._backward(args[0], kwargs)
        if function is Tensor.pin_memory:
            return args[0]

        self._note_used_attributes(tensors)
        if function in MOVES:
            return self._move(name, args[0], [*args[1:], *kwargs.values()], kwargs)
        self._check_call(name, args, tensors)
        return self._run(function, name, args, kwargs, tensors)

    def check_device(self, device: Any) -> bool:
        """Return whether `device` is a GPU. Any GPU but the process's own is a fault."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return False
        if device.index is None:
            if is_user_frame(_caller()):
                self.faults.bare_cuda(user_location())
        elif device.index != OWN_GPU.index:
            self.faults.hard_coded(user_location(), device)
        return True

    def _note_used_attributes(self, tensors: list[Tensor]) -> None:
        placements = filter(None, map(placement_of, tensors))
        attributes = {placement.attribute for placement in placements if placement.attribute}
        if attributes and is_user_frame(_caller()):
            self.used_attributes |= attributes

    def _run(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Run an operation on the CPU, and note where its results would be."""
        device = kwargs.get("device")
        wraps_tensor = name in ("tensor", "as_tensor") and args[:1] == tensors[:1]
        if device is not None:
            placement = Placement(self.check_device(device), user_location())
            kwargs["device"] = device if str(device) == "meta" else CPU
        elif function in _device_constructors() and not wraps_tensor:
            placement = Placement(origin=user_location())
        else:
            placement = self._placement_of_result(name, tensors)

        result = function(*args, **kwargs)
        if device is not None and isinstance(result, Tensor) and tensors and _storage(result) is _storage(tensors[0]):
            return self._copy_to(result, placement)  # On the CPU nothing was copied, but a real move would.
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and placement_of(output) is None:
                stays_on_cpu = name in PACKING and not output.is_floating_point()
                set_placement(output, Placement(origin=user_location()) if stays_on_cpu else placement)
                self._check_data_loading(placement)
        return result

    def _move(self, name: str, tensor: Tensor, targets: list[Any], kwargs: dict[str, Any]) -> Any:
        """Handle `to`, `cuda`, `cpu`, `type` and `type_as`, whose arguments are `targets`."""
        if name == "type" and not targets:
            return tensor.type().replace("torch.", "torch.cuda." if is_on_gpu(tensor) else "torch.")

        on_gpu, dtype = self._destination(name, tensor, targets)
        memory_format = kwargs.get("memory_format") or torch.preserve_format
        result = tensor.to(dtype, copy=kwargs.get("copy", False), memory_format=memory_format)
        if on_gpu != is_on_gpu(tensor):
            return self._copy_to(result, Placement(on_gpu, user_location()))
        set_placement(result, placement_of(tensor) or Placement(origin=user_location()))
        return result

    def _destination(self, name: str, tensor: Tensor, targets: list[Any]) -> tuple[bool, torch.dtype]:
        """Return whether a move ends on the GPU, and in which dtype."""
        if name == "cpu":
            return False, tensor.dtype
        if name == "cuda":
            device = next(filter(_is_device, targets), "cuda")
            return self.check_device(device), tensor.dtype

        on_gpu = is_on_gpu(tensor)
        dtype = tensor.dtype
        for target in targets:
            if isinstance(target, Tensor):
                on_gpu = is_on_gpu(target)
                dtype = target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif name == "type" and not isinstance(target, bool):  # This is torch.cuda.FloatTensor, or such a name.
                type_name = target if isinstance(target, str) else f"{target.__module__}.{target.__name__}"
                on_gpu = "cuda" in type_name and self.check_device("cuda")
                dtype = getattr(torch, type_name.split(".")[-1]).dtype
            elif _is_device(target):
                on_gpu = self.check_device(target)
        return on_gpu, dtype

    def _copy_to(self, tensor: Tensor, placement: Placement) -> Tensor:
        if placement.on_gpu == is_on_gpu(tensor) and placement_of(tensor) is not None:
            return tensor
        copy = tensor.clone()
        set_placement(copy, placement)
        self._check_data_loading(placement)
        return copy

    def _placement_of_result(self, name: str, tensors: list[Tensor]) -> Placement:
        """Return where the result of an operation on `tensors` would be, and report tensors on the wrong device."""
        if name in RECURRENT:  # The batch sizes of a packed sequence belong on the CPU, but a first state does not.
            tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not tensors:
            return Placement(origin=user_location())
        placements = [placement_of(tensor) or Placement(origin=user_location()) for tensor in tensors]
        first = placements[0]
        if name in MIXED_DEVICES_ALLOWED or name in PACKING:
            return first
        on_gpu = [placement for placement in placements if placement.on_gpu]

        if name in INDEXING:  # Indices may be on the CPU, and an assignment copies. Only GPU indices are a fault.
            indices = [tensor for tensor in tensors[1:] if tensor.dim() and not tensor.is_floating_point()]
            if not first.on_gpu and name == "__getitem__" and any(map(is_on_gpu, indices)):
                self.faults.left_on_cpu(first.origin, first.attribute, user_location())
                return on_gpu[0]
            return first

        # A tensor without dimensions may be on the CPU.
        pairs = zip(placements, tensors, strict=True)
        on_cpu = [placement for placement, tensor in pairs if not placement.on_gpu and tensor.size()]
        if on_gpu:
            for placement in on_cpu:
                self.faults.left_on_cpu(placement.origin, placement.attribute, user_location())
        return (on_gpu or on_cpu or placements)[0]

    def _check_call(self, name: str, args: Any, tensors: list[Tensor]) -> None:
        """Report the calls that fail on a GPU even if all their tensors are there."""
        if not tensors or not is_on_gpu(tensors[0]):
            return
        if name == "binary_cross_entropy" and torch.is_autocast_enabled("cuda"):
            self.faults.bce_under_autocast(user_location())
        elif name in ("numpy", "__array__") and not self._is_loading_data:
            self.faults.needs_cpu(user_location(), "can't convert cuda device type tensor to numpy")
        elif name == "_pack_padded_sequence" and is_on_gpu(args[1]):
            self.faults.needs_cpu(user_location(), "'lengths' argument should be a 1D CPU int64 tensor")
        self._check_data_loading(placement_of(tensors[0]) or Placement())

    def _check_data_loading(self, placement: Placement) -> None:
        if self._is_loading_data and placement.on_gpu:
            self.faults.loads_on_gpu(placement.origin or user_location())

    def _backward(self, loss: Tensor, kwargs: dict[str, Any]) -> None:
        """Run backward with this mode still on, so that custom autograd functions are checked too."""
        gradient = kwargs.get("gradient")
        if gradient is None:
            gradient = torch.ones_like(loss)
        retain_graph = bool(kwargs.get("retain_graph"))
        self._in_backward = True
        try:
            with self:
                _engine_run_backward(
                    (loss,), (gradient,), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
                )
        finally:
            self._in_backward = False


def _answer(question: str) -> Any:
    """Say where a tensor on the pretend GPU is. torch itself is told the truth wherever it would then use CUDA."""
    asker = _module_of(next(frame for frame in recipe_frames() if not _is_mode_frame(frame)))
    if asker == "torch.utils.checkpoint" or (asker.startswith("torch.") and question != "device"):
        return ANSWERS_ON_CPU[question]
    return ANSWERS_ON_GPU[question]


def _caller() -> FrameType:
    """Return the innermost frame that belongs neither to torch nor to the pretend GPU."""
    frames = (frame for frame in recipe_frames() if not _is_mode_frame(frame))
    return next(frame for frame in frames if not _module_of(frame).startswith(("torch.", f"{__package__}.")))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_mode_frame(frame: FrameType) -> bool:
    return frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__"


def _is_device(value: Any) -> bool:
    return isinstance(value, torch.device | str | int) and not isinstance(value, bool)


def _storage(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
