"""The checkpoint format: one safetensors file, with everything that is not a tensor as JSON in its header.

    checkpoints/step-000000120.safetensors
        header    format_version   "1"
                  state            JSON of `Trainer.state_dict()`, in which each tensor is {"tensor": NAME}
                  checksum         SHA-256 of the state and the tensors
        tensors   /model/..., /best/..., /optimizer/...

A checkpoint holds nothing that belongs to one rank and no generator's state, so any number of processes can resume
from it. Loading one runs no code.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import RunError, UsageError, warn
from ..options import FORMAT_VERSION
from .run_folder import CHECKPOINTS, RunFolder
from .weights import cpu_copy, read_safetensors

Checkpoint = dict[str, Any]


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, step: int, keep: int) -> None:
    """Write a checkpoint, and only then remove all but the newest `keep`."""
    tensors: dict[str, Tensor] = {}
    state = json.dumps(_to_json(checkpoint, "", tensors))
    header = {"format_version": str(FORMAT_VERSION), "state": state, "checksum": _checksum(state, tensors)}
    folder.sync_metrics()  # The checkpoint counts the rows of metrics.jsonl, so they must reach the disk first.
    folder.write(f"{CHECKPOINTS}/step-{step:09d}.safetensors", safetensors.torch.save(tensors, header))
    for file in _newest_first(folder)[keep:]:
        file.unlink()


def load_newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the newest intact checkpoint. Damaged ones are renamed, so that they cannot crowd intact ones out."""
    for file in _newest_first(folder):
        try:
            return read_checkpoint(file)
        except (SafetensorError, ValueError, KeyError) as error:
            renamed = file.rename(file.with_suffix(".damaged"))
            warn(f"The checkpoint {file} is damaged ({error}). It is now {renamed.name}; trying the one before.")
        except OSError as error:
            raise RunError(f"Cannot read {file}: {error}.") from None
    return None


def read_checkpoint(file: Path) -> Checkpoint:
    tensors, header = read_safetensors(file)
    version = header["format_version"]
    if int(version) > FORMAT_VERSION:
        raise UsageError(f"{file} has format version {version}, which needs a newer release of anyrank.")
    if _checksum(header["state"], tensors) != header["checksum"]:
        raise ValueError("its checksum does not match")
    return _from_json(json.loads(header["state"]), tensors)


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted((folder.path / CHECKPOINTS).glob("step-*.safetensors"), reverse=True)


def _checksum(state: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(state.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _to_json(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Move tensors out into `tensors`, and mark what JSON would lose: tuples, and dict keys that are numbers."""
    if isinstance(value, Tensor) and value.is_sparse:  # The momentum of a sparse embedding is sparse too.
        fields = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
        return {"sparse": _to_json(fields, path, tensors)}
    if isinstance(value, Tensor):
        tensors[path] = cpu_copy(value)
        return {"tensor": path}
    if isinstance(value, Mapping):
        return {"dict": [[key, _to_json(item, f"{path}/{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_to_json(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _from_json(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": path}:
            return tensors[path]
        case {"sparse": fields}:
            indices, values, shape, is_coalesced = _from_json(fields, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        case {"dict": pairs}:
            return {key: _from_json(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_from_json(items, tensors))
        case list():
            return [_from_json(item, tensors) for item in value]
    return value
