"""Putting a model's buffers back within a step. A `Snapshot` would be too slow there, since it copies everything."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..locations import attribute_location, is_user_class
from .encoding import is_dense

MAX_SMALL_BYTES = 2**24


class BufferPlace(NamedTuple):
    """Where a module keeps a buffer. A forward pass may assign another tensor there."""

    container: dict[str, Any]
    key: str
    required_shape: torch.Size | None = None

    def get(self) -> Tensor | None:
        """Return the buffer, or None if it is to be left alone."""
        value = self.container.get(self.key)
        if not isinstance(value, Tensor) or not is_dense(value):
            return None
        return value if self.required_shape in (None, value.shape) else None


def buffer_places(model: nn.Module, *, without: tuple[type, ...] = ()) -> dict[str, BufferPlace]:
    """Return the places by name. `without` names classes of modules to leave out."""
    places = {}
    for path, module in model.named_modules():
        if isinstance(module, without):
            continue
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # One that is not saved and has changed its shape is a cache, such as a table of rotary embeddings.
            required_shape = buffer.shape if key in module._non_persistent_buffers_set else None
            places[f"{path}.{key}"] = BufferPlace(module._buffers, key, required_shape)
    return places


def small_buffer_places(model: nn.Module) -> dict[str, BufferPlace]:
    """Return the places of those buffers that are small enough to be copied in every step."""
    places = buffer_places(model).items()
    return {
        name: place for name, place in places if (each := place.get()) is not None and each.nbytes <= MAX_SMALL_BYTES
    }


def parameters_likely_to_change(module: nn.Module) -> list[nn.Parameter]:
    """A forward pass may begin to change these only later, when the dry run is over."""
    own = list(module.parameters(recurse=False))
    if getattr(module, "max_norm", None) is not None:  # An embedding rescales the rows that it looks up.
        return own
    if not is_user_class(type(module)):
        return []
    if attribute_location(module, "data", in_constructor=False):  # As in `self.codebook.weight.data.copy_(...)`.
        return own + [parameter for child in module.children() for parameter in child.parameters(recurse=False)]
    return [parameter for parameter in own if not parameter.requires_grad]


class SavedBuffers:
    """The copies stay on the device."""

    def __init__(self, places: Mapping[str, BufferPlace]) -> None:
        self._saved: dict[str, tuple[BufferPlace, Tensor, Tensor]] = {}
        by_kind: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, place in places.items():
            tensor = place.get()
            if tensor is not None:
                copy = torch.empty_like(tensor)
                self._saved[name] = (place, tensor, copy)
                by_kind[tensor.device, tensor.dtype].append((copy, tensor))
        with torch.no_grad():
            for pairs in by_kind.values():  # A GPU copies each kind with a single kernel.
                torch._foreach_copy_([copy for copy, _ in pairs], [tensor for _, tensor in pairs])

    def any_changed(self, except_names: Collection[str], except_ids: Collection[int]) -> Tensor | None:
        """Return a flag on the device, without waiting for it. With None, no buffer has changed."""
        flags = []
        for name, (place, _, value) in self._saved.items():
            current = None if name in except_names else place.get()
            if current is None or id(current) in except_ids or (current.is_cpu and torch.equal(current, value)):
                continue
            if current.shape != value.shape:
                return torch.tensor(True)
            flags.append(((current != value) & (value == value)).any())  # A NaN differs even from itself.
        return torch.stack(flags).any() if flags else None

    def changed(self) -> dict[str, Tensor]:
        """Return a copy of each buffer that has changed. This waits for the device, which `restore` does not."""
        changed = {}
        for name, (place, _, value) in self._saved.items():
            current = place.get()
            if current is not None and not torch.equal(current, value):
                changed[name] = current.detach().clone()
        return changed

    def restore(self) -> None:
        for place, tensor, value in self._saved.values():
            if place.get() is not None:
                place.container[place.key] = tensor
                assign(tensor, value)


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what an extra forward pass does to buffers, such as BatchNorm's running statistics."""
    saved = SavedBuffers(buffer_places(model))
    try:
        yield
    finally:
        saved.restore()


def assign(tensor: Tensor, value: Tensor) -> None:
    is_expanded = 0 in tensor.stride()  # Several of its elements share their memory, so it cannot be written to.
    if tensor.shape == value.shape and not is_expanded:
        tensor.data.copy_(value)
    else:
        tensor.data = value.clone(memory_format=torch.contiguous_format)
