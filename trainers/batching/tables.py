"""Recognizing a dataset that only looks rows up, and so can be given all indices of a batch at once.

    def __getitem__(self, index):
        return self.features[index], self.labels[index]

The method's code is read first, because calling just any dataset with an array for its index could do harm.
"""

import dis
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from .samples import Rows

# What the method may name, besides its arrays. Each of these gives a number the same bits, alone or in a batch.
ROW_WISE_NAMES = {
    *("torch", "np", "tensor", "as_tensor", "from_numpy", "is_tensor", "tolist", "clone", "copy"),
    *("astype", "to", "float", "double", "long", "float32", "float64", "int64"),
}
ROW_WISE_OPERATORS = {"+", "-", "*", "/", "[]"}
# Python's instructions, by how their names begin. There is no loop among them, and none stores outside the method.
# A branch that depends on the sample raises an error for a batch.
HARMLESS_INSTRUCTIONS = (
    *("LOAD_", "STORE_FAST", "BUILD_", "BINARY_SUBSCR", "BINARY_SLICE", "RETURN_"),
    *("PUSH_NULL", "PRECALL", "KW_NAMES", "CALL", "RESUME", "NOP", "NOT_TAKEN"),
    *("TO_BOOL", "POP_JUMP_IF", "POP_JUMP_FORWARD", "JUMP_FORWARD"),
)
ARRAYS = (Tensor, np.ndarray, np.memmap)


def look_up_rows(dataset: Any, indices: Sequence[int]) -> Rows:
    """Return the batch at `indices`, or raise. The caller has to test that it is the batch of the single samples."""
    while type(dataset) is Subset:
        indices = [dataset.indices[index] for index in indices]
        dataset = dataset.dataset
    is_hugging_face = type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
    if not (is_hugging_face or type(dataset) is TensorDataset or _only_looks_up(dataset)):
        raise TypeError("The dataset is no table.")
    return Rows(_as_collated(dataset[np.array(indices)], len(indices)))


def _only_looks_up(dataset: Any) -> bool:
    names = _names_in_harmless(type(dataset).__getitem__.__code__)
    if names is None:
        return False
    values = [vars(dataset).get(name, NotImplemented) for name in names - ROW_WISE_NAMES]
    return all(value is None or type(value) in (*ARRAYS, bool, int, float) for value in values)


@cache
def _names_in_harmless(code: CodeType) -> set[str] | None:
    """Return the attributes and globals that the code names, or None if it does more than look up and compute."""
    for instruction in dis.get_instructions(code):
        is_row_wise = instruction.opname == "BINARY_OP" and instruction.argrepr in ROW_WISE_OPERATORS
        if not is_row_wise and not instruction.opname.startswith(HARMLESS_INSTRUCTIONS):
            return None
    return set(code.co_names)


def _as_collated(columns: Any, size: int) -> Any:
    """`default_collate` makes tensors of arrays, and lists of tuples."""
    if type(columns) in (tuple, list):
        return [_as_collated(column, size) for column in columns]
    if isinstance(columns, Mapping):
        return {name: _as_collated(column, size) for name, column in columns.items()}
    if not isinstance(columns, ARRAYS) or columns.shape[:1] != (size,):
        raise TypeError("A column has no row for each sample.")
    return torch.as_tensor(columns).contiguous()
