"""Numbers by which the ranks speak of the same weight. They give them in the same order."""

import itertools
from collections.abc import Iterable
from weakref import WeakValueDictionary

from torch import Tensor


class Numbering:
    """It does not keep a weight alive."""

    def __init__(self) -> None:
        self.by_number: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._by_id: dict[int, int] = {}
        self._counter = itertools.count()

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if self.number_of(tensor) is None:
                number = self._by_id[id(tensor)] = next(self._counter)
                self.by_number[number] = tensor

    def number_of(self, tensor: Tensor) -> int | None:
        number = self._by_id.get(id(tensor))
        return number if number is not None and self.by_number.get(number) is tensor else None


weights = Numbering()
