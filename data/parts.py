"""A dataset's training, validation and test splits."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch.utils.data import Dataset


class SizedDataset(Protocol):
    """Any map-style dataset with a length, such as a `TensorDataset` or the readers' own `Samples`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Samples(Dataset):
    """A dataset that shows some `rows` of a larger store of samples, as `torch.utils.data.Subset` does.

    `names` has a name for every sample in the store, and `contents` is a hash of the whole store.
    """

    def __init__(self, names: Sequence[str], contents: str) -> None:
        self.names = names
        self.contents = contents
        self.rows = np.arange(len(names))

    def __len__(self) -> int:
        return len(self.rows)

    def plain(self, index: int) -> Any:
        """Return a sample without any padding."""
        return self[index]

    def sample_name(self, index: int) -> str:
        return self.names[self.rows[index]]

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the samples and their order, but not with the location of their files."""
        return digest(self.contents, self.rows)

    def select(self, rows: np.ndarray) -> "Samples":
        """Return a subset that shares this dataset's store."""
        subset = copy.copy(self)
        subset.rows = self.rows[rows]
        return subset


@dataclass(frozen=True)
class Parts:
    """What a reader returns: the splits, the shape of one input, the classes, and a line that describes them.

    `notes` describe the files as they were before decoding. `skipped` maps each file that was left out to the reason.
    `remarks` are warnings about data that was repaired, passed over or missing. `corrections` say how this data is
    read or split otherwise than in format version 1, so that a run of that version can go on with it.
    `value_ranges` has the values that became 0 and 1 in images deeper than 8 bits.
    """

    train: SizedDataset
    val: SizedDataset | None
    test: SizedDataset | None
    shape: tuple[int, ...]
    classes: Sequence[str]
    description: str
    notes: Mapping[str, str] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    remarks: Sequence[str] = field(default=(), kw_only=True)
    corrections: Sequence[str] = field(default=(), kw_only=True)
    value_ranges: Sequence[tuple[float, float]] = field(default=(), kw_only=True)

    @property
    def facts(self) -> dict[str, Any]:
        """What is needed to rebuild and use a trained model when the data is no longer there."""
        facts = {"shape": list(self.shape), "classes": list(self.classes)}
        if self.value_ranges:
            return facts | {"value_ranges": [list(value_range) for value_range in self.value_ranges]}
        return facts


def digest(*items: Any) -> str:
    """Return a short hash of `items`. Arrays are hashed by their bytes, and other values by their `repr`."""
    hasher = hashlib.blake2b(digest_size=12)
    for item in items:
        if isinstance(item, np.ndarray):
            hasher.update(np.ascontiguousarray(item).data)
        else:
            hasher.update(repr(item).encode())
    return hasher.hexdigest()
