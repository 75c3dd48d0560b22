"""Splitting a recipe's training samples for --fold or --val-fraction, with each of its `groups` kept whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyrank.trainers import Options, UsageError
from anyrank.trainers.options import parse_fold


def held_out_indices(num_samples: int, groups: Sequence[Any] | None, options: Options) -> tuple[list[int], list[int]]:
    """Return the indices to train on and those to validate on, both in order. --fold overrides --val-fraction."""
    from anyrank.data import DataError  # The readers take a while to load, and most recipes need none.
    from anyrank.data.splitting import choose_validation

    names = None if groups is None else _group_names(groups, num_samples)
    fold = parse_fold(options.fold) if options.fold else None
    try:
        is_val = choose_validation(
            num_samples, options.val_fraction, options.building_seed, fold=fold, groups=names, group_word="group"
        )
    except DataError as error:
        raise UsageError(str(error)) from None
    return np.flatnonzero(~is_val).tolist(), np.flatnonzero(is_val).tolist()


def _group_names(groups: Any, num_samples: int) -> np.ndarray:
    """Return each sample's group as text, so that the split does not depend on what holds the groups."""
    entries = _as_python(groups)
    if isinstance(entries, str | bytes | dict | set) or not hasattr(entries, "__len__"):
        raise UsageError(
            f"`groups` is a {type(groups).__name__}, but must be a list with the group of each training sample."
        )
    if len(entries) != num_samples:
        raise UsageError(
            f"`groups` has {len(entries)} entries, but `train` has {num_samples} samples. "
            "Give one group for each training sample, in the same order."
        )
    return np.array([_group_name(entry, index) for index, entry in enumerate(entries)])


def _group_name(entry: Any, index: int) -> str:
    value = _as_python(entry)
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A table's column of whole numbers is often read as floats.
    if not isinstance(value, int | str | bytes):
        raise UsageError(f"`groups[{index}]` is {value!r}, but each sample's group must be an int or a string.")
    return str(value)


def _as_python(value: Any) -> Any:
    """Turn an array, a tensor or a pandas Series into a list, and one element of those into a number or a string."""
    return value.tolist() if hasattr(value, "tolist") else value
