"""What a recipe's `predict` returns: tensors and lists with a row for each sample, nested in tuples and dicts."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate.utils import honor_type
from torch import Tensor

from anyrank.trainers import UsageError
from anyrank.trainers.batching.nested import map_tensors

DEFAULT_NAME = "prediction"
EXPECTED = "It must return a tensor or a list with a row for each sample, or a tuple or dict of such."


def checked_rows(result: Any, batch_size: int) -> Any:
    """Return the result for one batch on the CPU, or refuse it if it does not have a row for each sample."""
    if isinstance(result, Mapping) and result:
        return {key: checked_rows(value, batch_size) for key, value in result.items()}
    if isinstance(result, tuple) and result:
        return honor_type(result, (checked_rows(value, batch_size) for value in result))
    if isinstance(result, np.ndarray):
        is_numeric = result.dtype.kind in "biufc"
        result = torch.from_numpy(result.copy()) if is_numeric else result.tolist()

    if isinstance(result, Tensor):
        if result.shape[:1] != (batch_size,):
            raise UsageError(f"`predict` gave the shape {list(result.shape)} for a batch of {batch_size}. {EXPECTED}")
    elif not isinstance(result, list):
        raise UsageError(f"`predict` gave a {type(result).__name__}. {EXPECTED}")
    elif len(result) != batch_size:
        raise UsageError(f"`predict` gave a list of {len(result)} for a batch of {batch_size}. {EXPECTED}")
    # A view would keep its whole storage alive, and the model may write to that again.
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), result)


def concatenate(chunks: Sequence[Any]) -> Any:
    """Join the checked results of consecutive batches."""
    first = chunks[0]
    layouts = sorted({_layout(chunk) for chunk in chunks})
    if len(layouts) > 1:
        raise UsageError(f"`predict` gave {layouts[0]} for one batch and {layouts[1]} for another.")
    if isinstance(first, dict):
        return {key: concatenate([chunk[key] for chunk in chunks]) for key in first}
    if isinstance(first, tuple):
        return honor_type(first, (concatenate(parts) for parts in zip(*chunks, strict=True)))
    if isinstance(first, list):
        return list(chain.from_iterable(chunks))

    shapes = sorted({tuple(chunk.shape[1:]) for chunk in chunks})
    if len(shapes) > 1:
        raise UsageError(
            f"`predict` gave rows of the shape {list(shapes[0])} for one batch and {list(shapes[-1])} for another, "
            "so their padding depends on how the samples are batched. Return a list of rows without the padding: "
            "`[row[:length] for row, length in zip(outputs, lengths)]`."
        )
    return torch.cat(list(chunks))


def named_columns(result: Any, name: str = "") -> dict[str, Any]:
    """Return each tensor or list in a result under a name, which is made of the keys and positions that lead to it."""
    if isinstance(result, Mapping):
        parts = {f"{name}.{key}" if name else str(key): value for key, value in result.items()}
    elif isinstance(result, tuple):
        fields = getattr(result, "_fields", None)  # A named tuple has these.
        if fields:
            return named_columns(dict(zip(fields, result, strict=True)), name)
        parts = {f"{name or DEFAULT_NAME}_{position}": value for position, value in enumerate(result)}
    else:
        return {name or DEFAULT_NAME: result}

    columns: dict[str, Any] = {}
    for part_name, part in parts.items():
        columns |= named_columns(part, part_name)
    return columns


def _layout(chunk: Any) -> str:
    if isinstance(chunk, dict):
        return f"a dict of {', '.join(sorted(map(str, chunk)))}"
    if isinstance(chunk, tuple):
        return f"a tuple of {len(chunk)}"
    return "a list" if isinstance(chunk, list) else "a tensor"
