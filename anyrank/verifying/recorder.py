"""The runs of `verify` save after every step, but write down only what is compared."""

import json
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from anyrank import job
from anyrank.trainers import Options
from anyrank.trainers.checkpoint.checkpointer import Checkpointer
from anyrank.trainers.checkpoint.run_folder import CHECKPOINTS, RunFolder
from anyrank.trainers.checkpoint.serialization import Checkpoint, save_checkpoint
from anyrank.trainers.distributed import pickling
from anyrank.trainers.state.encoding import encode
from anyrank.trainers.state.state_dicts import weights_sha256

from .compact import sketch
from .lockstep import remove_followed


def read_weights_after(run_folder: Path, step: int) -> dict[str, Any]:
    """Return what stands for each weight and buffer, in the model's order. With --shards, that is its hash."""
    return pickling.load(run_folder / _file_name(step))


def _file_name(step: int) -> str:
    return f"weights-{step}.pt"


def install_recorder(reference_folder: Path | None) -> None:
    """This changes every later job of the process, so call it only in a process of the job."""
    job.Checkpointer = partial(Recorder, reference_folder=reference_folder)  # type: ignore[misc, assignment]


class Recorder(Checkpointer):
    """It takes the place of the job's `Checkpointer`, so all that a run checks before it saves is still checked."""

    def __init__(
        self, options: Options, folder: RunFolder | None, description: Mapping[str, Any], reference_folder: Path | None
    ) -> None:
        super().__init__(options, folder, description)
        self.reference_folder = reference_folder

    def _write(self, folder: RunFolder, state: Checkpoint, step: int) -> None:
        # A run that could not be saved must still fail. These lines build the files' headers, and write nothing.
        checkpoint = state | {"run": self.description}
        json.dumps(encode(checkpoint, "", {}))
        next(self._weights_file(state, "model"))

        folder.write(_file_name(step), partial(pickling.save, self._stand_ins(state)))
        if step == self.options.max_steps:
            self._make_room(folder, step)
            save_checkpoint(folder, checkpoint, step, keep=1)

    def _stand_ins(self, state: Checkpoint) -> dict[str, Any]:
        if self.options.shards:
            return {name: weights_sha256({name: value}) for name, value in state["model"].items()}
        averages = {f"the average of {name}": value for name, value in state.get("ema", {}).items()}
        return tree_map_only(Tensor, partial(sketch, is_relative=True), state["model"] | averages)

    def _make_room(self, folder: RunFolder, step: int) -> None:
        """The run that stops is the last of all, so no run will take the steps so far again."""
        if self.reference_folder:
            remove_followed(self.reference_folder, last_step=step)
        shutil.rmtree(folder.path / CHECKPOINTS, ignore_errors=True)  # A validation may have saved this step already.
