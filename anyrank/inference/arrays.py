"""Files of arrays as the input of a recipe's `predict`, and its predictions as files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from anyrank.trainers import UsageError
from anyrank.trainers.checkpoint.run_folder import write_file

from .tables import write_csv

ARRAY_SUFFIXES = (".npy", ".pt", ".safetensors")
TABLE = "predictions.csv"
TENSORS = "predictions.safetensors"
MOST_VALUES_IN_TABLE = 100  # A tensor with more values for each sample is left out of the table.


def read_array(file: Path) -> Tensor:
    """Return the one array in a file, which has a row for each sample. Reading it runs no code."""
    loaded: Any
    try:
        if file.suffix == ".npy":
            loaded = torch.from_numpy(np.load(file, allow_pickle=False))
        elif file.suffix == ".pt":
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        else:
            loaded = safetensors.torch.load_file(file)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from None
    except Exception:  # Each library has errors of its own, and some advise loading unsafely.
        raise UsageError(f"Cannot read {file}: it is damaged, or holds more than an array of numbers.") from None

    if isinstance(loaded, Mapping) and len(loaded) == 1:
        (loaded,) = loaded.values()
    if not isinstance(loaded, Tensor) or loaded.dim() == 0:
        raise UsageError(f"{file} must hold one array, with a row for each sample. For more, use run.predict(dataset).")
    return loaded


def write_columns(folder: Path, columns: Mapping[str, Any], sample_names: Sequence[str]) -> list[Path]:
    """Write all tensors to one file, and whatever is small enough to a table. Returns the files."""
    tensors: dict[str, Tensor] = {}
    table: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if isinstance(column, Tensor):
            tensors[name] = column.contiguous()
            table |= _table_columns(name, column)
        elif all(isinstance(row, Tensor) for row in column):
            tensors |= {f"{name}.{index}": row.contiguous() for index, row in enumerate(column)}
        else:
            table[name] = [_as_cell(row) for row in column]

    write_csv(folder / TABLE, ["sample", *table], zip(sample_names, *table.values(), strict=True))
    if not tensors:
        (folder / TENSORS).unlink(missing_ok=True)  # An earlier one would seem to belong to this table.
        return [folder / TABLE]
    write_file(folder / TENSORS, safetensors.torch.save(tensors))
    return [folder / TABLE, folder / TENSORS]


def _table_columns(name: str, tensor: Tensor) -> dict[str, list[Any]]:
    if tensor.is_complex() or tensor[0].numel() > MOST_VALUES_IN_TABLE:
        return {}
    if tensor.dim() == 1:
        return {name: tensor.tolist()}
    return {f"{name}[{position}]": values for position, values in enumerate(tensor.flatten(1).T.tolist())}


def _as_cell(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
