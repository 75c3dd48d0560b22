"""The contents of the tensors, arrays, lists and generators that a recipe's variables hold, saved before each step.

Whatever is large and has not been seen to change is not copied. A tensor's version is noted instead, so that a change
which cannot be undone is at least noticed.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .buffers import assign
from .encoding import is_dense
from .fingerprint import is_iterator
from .scopes import GENERATORS, MAX_ITEMS_SEARCHED
from .snapshot import copy_contents, has_contents, put_contents

MAX_SMALL_BYTES = 2**18
IMMUTABLE = frozenset({str, int, float, bool})


class SavedObjects:
    """`written` has the identities of the objects that are copied whatever their size. This adds more to it."""

    def __init__(self, objects: Iterable[Any], written: set[int]) -> None:
        self.written = written
        self.is_outdated = False  # Whether the objects should be sorted anew.
        self._has_iterator = False
        self._watched: list[Tensor] = []
        self._containers: list[Any] = []
        self._long_lists: list[list[Any]] = []
        by_kind: dict[object, list[Tensor]] = defaultdict(list)
        for item in {id(each): each for each in objects if may_change(each)}.values():
            if is_iterator(item):
                self._has_iterator = True
            elif isinstance(item, list) and not is_small(item):
                self._long_lists.append(item)
            elif id(item) not in written and not is_always_copied(item):
                self._watched += [item] if isinstance(item, Tensor) and not item.is_inference() else []
            elif isinstance(item, Tensor):
                by_kind[item.device, item.dtype].append(item)
            else:
                self._containers.append(item)
                written.add(id(item))  # It may yet grow large.
        self._copies = [(tensors, [torch.empty_like(each) for each in tensors]) for tensors in by_kind.values()]
        self._copied_weights = [each for kind in by_kind.values() for each in kind if isinstance(each, nn.Parameter)]
        self._lengths = list(map(len, self._long_lists))
        self._searched = [each for each in self._containers if isinstance(each, dict | list | deque)]
        self._layout = self._layout_now()

    def has_other_layout(self) -> bool:
        """Whether a tensor has been resized, or a container has got another object that may change."""
        return self.is_outdated or self._layout != self._layout_now()

    def save(self) -> None:
        if self._copies:
            with torch.no_grad():
                for tensors, copies in self._copies:  # A GPU copies each kind with a single kernel.
                    torch._foreach_copy_(copies, tensors)
        self._addresses = [tensor.data_ptr() for tensor in self._copied_weights]
        self._contents = list(map(copy_contents, self._containers))
        self._versions = self._versions_now()
        if self._long_lists:  # One that grows is a log, and changes only at its end.
            pairs = zip(self._long_lists, self._lengths, strict=True)
            self._items = [each[:] if len(each) == old and id(each) in self.written else None for each, old in pairs]
            self._lengths = list(map(len, self._long_lists))

    def note_writes(self) -> None:
        if self._versions != self._versions_now():
            versions = zip(self._watched, self._versions, self._versions_now(), strict=True)
            self.written.update(id(tensor) for tensor, before, now in versions if now != before)
            self.is_outdated = True

    def restore(self) -> bool:
        """Return whether all that may have changed could be put back."""
        for weight, address in zip(self._copied_weights, self._addresses, strict=True):
            if weight.data_ptr() != address:  # The loss has given it other `.data`, which may be another weight's.
                weight.data = torch.empty_like(weight)
        for tensors, copies in self._copies:
            for tensor, saved in zip(tensors, copies, strict=True):
                assign(tensor, saved)
        for item, contents in zip(self._containers, self._contents, strict=True):
            if not has_contents(item, contents):  # Some cannot be written to at all.
                put_contents(item, contents)
        for number, long_list in enumerate(self._long_lists):
            long_list[:] = self._items[number] or long_list[: self._lengths[number]]
        return not self._has_iterator and self._versions == self._versions_now()

    def _versions_now(self) -> list[tuple[int, int]]:
        """The address shows an assignment to `.data`."""
        return [(tensor._version, tensor.data_ptr()) for tensor in self._watched]

    def _layout_now(self) -> list[object]:
        layout: list[object] = [tensor.shape for tensors, _ in self._copies for tensor in tensors]
        for container in self._searched:
            if len(container) <= MAX_ITEMS_SEARCHED:
                items = container.values() if isinstance(container, dict) else container
                layout += [id(item) for item in items if type(item) not in IMMUTABLE]
        return layout


def may_change(item: Any) -> bool:
    if isinstance(item, Tensor):
        return is_dense(item)
    if type(item) in IMMUTABLE:
        return False
    return isinstance(item, (np.ndarray, dict, list, set, deque, *GENERATORS)) or is_iterator(item)


def is_small(item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray):
        return item.nbytes <= MAX_SMALL_BYTES
    return not isinstance(item, dict | list | set) or len(item) <= MAX_ITEMS_SEARCHED


def is_always_copied(item: Any) -> bool:
    return is_small(item) and not (isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and item.requires_grad))
