"""The checkpoint format: one safetensors file, with everything that is not a tensor as JSON in its header.

    checkpoints/step-000000120.safetensors
        header    format_version   "2"
                  state            JSON of `Trainer.state_dict()`, in which each tensor is {"tensor": NAME}
                  checksum         SHA-256 of the state and the tensors
        tensors   /model/..., /best/..., /optimizer/..., /python_state/...

A checkpoint holds nothing that belongs to one rank and no generator's state, so any number of processes can resume
from it. Loading one runs no code.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from ..errors import RunError, UsageError
from ..options import FORMAT_VERSION
from ..state.encoding import decode, encode, tensor_bytes
from .run_folder import CHECKPOINTS, RunFolder
from .tensor_files import read_safetensors, safetensors_layout

Checkpoint = dict[str, Any]


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, step: int, keep: int) -> None:
    """Write a checkpoint. Once it is on the disk, all but the newest `keep` are removed."""
    tensors: dict[str, Tensor] = {}
    state = json.dumps(encode(checkpoint, "", tensors))

    def write(stream: BinaryIO) -> None:
        """Each tensor leaves the GPU once, for both the checksum and the file. So the header is written last."""
        metadata = {"format_version": str(FORMAT_VERSION), "state": state, "checksum": _checksum("", {})}
        _, positions = safetensors_layout(tensors, metadata)  # Every checksum has the same length.

        def write_tensor(name: str, contents: bytes | memoryview) -> None:
            stream.seek(positions[name])
            stream.write(contents)

        header, _ = safetensors_layout(tensors, metadata | {"checksum": _checksum(state, tensors, write_tensor)})
        stream.seek(0)
        stream.write(header)

    folder.sync_metrics()  # The checkpoint counts the rows of metrics.jsonl, so they must reach the disk first.
    folder.write(f"{CHECKPOINTS}/step-{step:09d}.safetensors", write)
    folder.remove_after_writes(_newest_first(folder)[keep:])


def load_newest_checkpoint(folder: RunFolder) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the newest intact checkpoint, if there is one, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for file in _newest_first(folder):
        try:
            return read_checkpoint(file), damaged
        except (ValueError, KeyError) as error:
            damaged[file] = str(error)
        except OSError as error:
            raise RunError(f"Cannot read {file}: {error}.") from None
    return None, damaged


def read_checkpoint(file: Path) -> Checkpoint:
    tensors, header = read_safetensors(file)
    version = header["format_version"]
    if int(version) > FORMAT_VERSION:
        raise UsageError(f"{file} has format version {version}, which needs a newer release of anyrank.")
    if _checksum(header["state"], tensors) != header["checksum"]:
        raise ValueError("its checksum does not match")
    return decode(json.loads(header["state"]), tensors) | {"format_version": int(version)}


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted((folder.path / CHECKPOINTS).glob("step-*.safetensors"), reverse=True)


def _checksum(
    state: str, tensors: Mapping[str, Tensor], on_tensor: Callable[[str, bytes | memoryview], None] | None = None
) -> str:
    digest = hashlib.sha256(state.encode())
    for name, tensor in sorted(tensors.items()):
        contents = tensor_bytes(tensor)
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(contents)
        if on_tensor:
            on_tensor(name, contents)
    return digest.hexdigest()
