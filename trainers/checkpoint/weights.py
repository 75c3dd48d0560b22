"""Files of weights: a run's own, or a state dict from elsewhere. Reading them runs no code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..errors import UsageError
from .run_folder import BEST_WEIGHTS

WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)")  # DataParallel and DDP add the first, torch.compile the second.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
HEADER_FIELDS = ("facts", "options", "data")  # These names are part of the stored format.


class Weights(NamedTuple):
    """A state dict, and what a run's own files keep beside it in their header."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any]  # The recipe's `facts`, such as the names of the classes.
    options: dict[str, Any]  # The options that shaped the network.
    data: dict[str, Any]  # The size and the fingerprint of each split.


def weights_to_bytes(weights: Weights) -> bytes:
    header = {name: json.dumps(getattr(weights, name)) for name in HEADER_FIELDS}
    return safetensors.torch.save(copy_weights(weights.tensors), {"format": "pt"} | header)


def read_weights(path: str | Path, *, strip_prefixes: bool = True) -> Weights:
    """Read a file of weights, or the best weights in a run's folder."""
    file = Path(path, BEST_WEIGHTS) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"There are no weights at {file}. Give a run's folder, or a .safetensors or .pt file.")
    try:
        if file.suffix.lower() == ".safetensors":
            tensors, header = read_safetensors(file)
        else:
            tensors = _read_torch_file(file)
            header = {}
        fields = {name: dict(json.loads(header.get(name, "{}"))) for name in HEADER_FIELDS}
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"Cannot read the weights in {file}: {error}") from None

    while strip_prefixes and tensors and all(map(WRAPPER_PREFIX.match, tensors)):
        tensors = {WRAPPER_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}
    return Weights(tensors, **fields)


def read_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the header. The tensors are copies, so the file may be replaced afterwards."""
    with safe_open(file, "pt") as stored:
        names = stored.keys()
        return {name: stored.get_tensor(name).clone() for name in names}, stored.metadata() or {}


def _read_torch_file(file: Path) -> dict[str, Tensor]:
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # torch raises many types of error, and its message advises loading unsafely.
        raise ValueError(
            "it is damaged, or holds more than tensors. Save it with torch.save(model.state_dict(), FILE)."
        ) from None

    for key in STATE_DICT_KEYS:
        if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
            loaded = loaded[key]
            break
    if not isinstance(loaded, Mapping) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise ValueError(f"it is no state dict, and has none under {', '.join(STATE_DICT_KEYS)}.")
    return {str(name): tensor for name, tensor in loaded.items()}


def load_weights(model: nn.Module, state_dict: Mapping[str, Tensor], source: object) -> None:
    """Like `model.load_state_dict`, but a mismatch is reported as bad input that came from `source`."""
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        _, _, details = str(error).partition(":")
        raise UsageError(f"The model does not fit the weights of {source}:{details}") from None


def copy_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: cpu_copy(tensor) for name, tensor in state_dict.items()}


def cpu_copy(tensor: Tensor) -> Tensor:
    """Return a copy as safetensors wants it: on the CPU, contiguous, and sharing memory with no other tensor."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
