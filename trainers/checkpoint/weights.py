"""Files of weights: a run's own, or a state dict from elsewhere. Reading them runs no code."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..state.encoding import decode, encode, tensor_bytes
from ..state.state_dicts import EXTRA_STATE, frozen_checksum, load_saved_state
from .run_folder import BEST_WEIGHTS, CHECKPOINTS
from .tensor_files import read_safetensors, safetensors_chunks

WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)")  # DataParallel and DDP add the first, torch.compile the second.
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
HEADER_FIELDS = ("facts", "options", "data", "counters", "frozen")  # These names are part of the stored format.
CHECKSUM = "anyrank_crc32"
ENCODED_PREFIX = "/encoded"


class Weights(NamedTuple):
    """A state dict, and what a run's own files keep beside it in their header."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any]  # The recipe's `facts`, such as the names of the classes.
    options: dict[str, Any]  # The options that shaped the network.
    data: dict[str, Any]  # The size and the fingerprint of each split.
    counters: Mapping[str, Any] = {}  # The run's `step`, `epoch` and `total_steps`.
    frozen: Mapping[str, int] = {}  # A checksum of each frozen weight that the file leaves out.

    def load_into(self, model: nn.Module, source: object) -> None:
        """A mismatch is reported as bad input that came from `source`."""
        load_weights(model, self.tensors, source, self.frozen)


def weights_file_chunks(weights: Weights) -> Iterator[bytes | memoryview]:
    """What safetensors cannot hold as it is, such as a module's extra state, is encoded in the header."""
    header = {name: json.dumps(getattr(weights, name)) for name in HEADER_FIELDS}
    tensors = {name: value for name, value in weights.tensors.items() if _is_plain_tensor(value)}
    others = {name: value for name, value in weights.tensors.items() if name not in tensors}
    if others:
        header["encoded"] = json.dumps(encode(others, ENCODED_PREFIX, tensors))
    return safetensors_chunks(tensors, {"format": "pt", CHECKSUM: _checksum(tensors, header)} | header)


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> str:
    checksum = zlib.crc32(" ".join(header.get(name, "") for name in (*HEADER_FIELDS, "encoded")).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensor_bytes(tensors[name]), checksum)
    return str(checksum)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_sparse and value.dtype != torch.complex128


def read_weights(path: str | Path, *, strip_prefixes: bool = True) -> Weights:
    """Read a file of weights, or the best weights in a run's folder."""
    file = Path(path, BEST_WEIGHTS) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"There are no weights at {file}. Give a run's folder, or a .safetensors or .pt file.")
    try:
        if file.suffix.lower() == ".safetensors":
            stored, header = read_safetensors(file)
            if CHECKSUM in header and header[CHECKSUM] != _checksum(stored, header):
                raise ValueError("its checksum does not match")
            tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(ENCODED_PREFIX)}
            tensors |= decode(json.loads(header.get("encoded", "{}")), stored)
        else:
            tensors = _read_torch_file(file)
            header = {}
        fields = {name: dict(json.loads(header.get(name, "{}"))) for name in HEADER_FIELDS}
    except OSError as error:
        raise UsageError(f"Cannot read the weights in {file}: {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(_explain_damage(file, str(error))) from None

    while strip_prefixes and tensors and all(map(WRAPPER_PREFIX.match, tensors)):
        tensors = {WRAPPER_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}
    return Weights(tensors, **fields)


def _explain_damage(file: Path, cause: str) -> str:
    if file.suffix.lower() != ".safetensors":
        return f"Cannot read the weights in {file}: {cause}"
    message = f"Cannot read the weights in {file}, which is damaged: {cause}."
    if (file.parent / CHECKPOINTS).is_dir():
        message += " Resuming the run writes the file again from its checkpoint."
    return message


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
    if not isinstance(loaded, Mapping) or not all(map(_belongs_in_state_dict, loaded.items())):
        raise ValueError(f"it is no state dict, and has none under {', '.join(STATE_DICT_KEYS)}.")
    return {str(name): tensor for name, tensor in loaded.items()}


def _belongs_in_state_dict(item: tuple[Any, Any]) -> bool:
    name, value = item
    return isinstance(value, Tensor) or str(name).endswith(EXTRA_STATE)


def load_weights(
    model: nn.Module, state_dict: Mapping[str, Tensor], source: object, frozen: Mapping[str, int] | None = None
) -> None:
    """Like `model.load_state_dict`, but a mismatch is reported as bad input that came from `source`.

    Where `state_dict` lacks a module's extra state, the module keeps its own. It also keeps the `frozen` weights that
    `state_dict` lacks, if they have the given checksums.
    """
    frozen = frozen or {}
    kept = {}
    for name, value in model.state_dict().items():
        if name.endswith(EXTRA_STATE):
            kept[name] = value
        elif name in frozen and name not in state_dict:
            if frozen_checksum(value) != frozen[name]:
                raise UsageError(
                    f"The frozen weight {name} is not the one that {source} was trained with. Only the adapter was "
                    "saved, so the recipe has to build the same base model."
                )
            kept[name] = value
    try:
        load_saved_state(model, kept | dict(state_dict), strict=True)
    except RuntimeError as error:
        _, _, details = str(error).partition(":")
        raise UsageError(f"The model does not fit the weights of {source}:{details}") from None
