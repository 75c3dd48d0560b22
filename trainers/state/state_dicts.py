"""Saving, loading and hashing a model's state dict."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from .encoding import can_encode, cpu_copy, tensor_bytes, tensor_checksum
from .python_state import cannot_save

EXTRA_STATE = "_extra_state"  # A state dict holds the result of `get_extra_state` under this name.


def savable_state_dict(model: nn.Module, warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the model's state dict, without any extra state that a checkpoint cannot hold."""
    state_dict = model.state_dict()
    for name, value in list(state_dict.items()):
        if not can_encode(value):
            warn(cannot_save(f"model.{name}", value))
            del state_dict[name]
    return state_dict


def load_saved_state(model: nn.Module, saved: Mapping[str, Any], *, strict: bool = False) -> None:
    """Like `model.load_state_dict`, for a plain dict. A layer keeps what cannot be saved, such as quantized weights.

    torch notes each layer's version beside a state dict. Without that, a layer converts its entries from the oldest
    format, which is right only for weights from elsewhere that have other names than the model's.
    """
    own = model.state_dict()
    unsaved = {name: value for name, value in own.items() if not can_encode(value) and not name.endswith(EXTRA_STATE)}
    state_dict = OrderedDict(unsaved | dict(saved))
    if not strict or state_dict.keys() == own.keys():
        state_dict._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
    model.load_state_dict(state_dict, strict=strict)


def copy_weights(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: cpu_copy(value) if isinstance(value, Tensor) else deepcopy(value) for name, value in state_dict.items()
    }


def frozen_checksum(weight: Tensor) -> int:
    """This is the same in every precision that a run may cast the weight to."""
    return tensor_checksum(weight.detach().cpu().float())


def weights_sha256(state_dict: Mapping[str, Any]) -> str:
    """Hash the bytes of all tensors, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(state_dict):
        if isinstance(state_dict[name], Tensor):
            digest.update(tensor_bytes(state_dict[name]))
    return digest.hexdigest()
