"""The hook that saves a run: every so many steps or minutes, and whenever the loop asks for it."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching.batch import Batch
from ..errors import Pause, RunError
from ..hooks import Hook
from ..options import Options
from ..steps.non_finite import non_finite_parameters
from ..trainer import Trainer
from .run_folder import BEST_WEIGHTS, EMA_WEIGHTS, LAST_WEIGHTS, RunFolder
from .serialization import Checkpoint, save_checkpoint
from .weights import Weights, weights_file_chunks

OVERDUE_VOTE = "/overdue"  # Clocks differ between the ranks, so they vote. One vote is enough.


class Checkpointer(Hook):
    """Every rank has one, but only the main rank's has a `folder` and writes. It also pauses at --max-steps."""

    def __init__(self, options: Options, folder: RunFolder | None, description: Mapping[str, Any]) -> None:
        self.options = options
        self.folder = folder
        self.description = description

    def on_start(self, trainer: Trainer) -> None:
        self.facts = dict(trainer.recipe.facts)
        self._non_finite_at_start = non_finite_parameters(trainer.model)
        self._note_saved(trainer.progress.step)

    def votes(self) -> dict[str, float]:
        minutes_since_save = (time.monotonic() - self._saved_at) / 60
        return {OVERDUE_VOTE: float(minutes_since_save > self.options.checkpoint_minutes)}

    def count_votes(self, totals: Mapping[str, float]) -> None:
        self._is_overdue = totals[OVERDUE_VOTE] > 0

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        step = trainer.progress.step
        if step >= (self.options.max_steps or math.inf):
            raise Pause
        every = self.options.checkpoint_every
        is_due = self._is_overdue or (every is not None and step % every == 0)
        if is_due and step > self._saved_step:
            trainer.save()

    def on_save(self, trainer: Trainer, *, is_last: bool) -> None:
        """Write a checkpoint, and then the files of the last and the best weights. Only the last waits for the disk."""
        step = trainer.progress.step
        if self.folder:
            self._require_finite_parameters(trainer)
            self.folder.wait_for_disk()
            with nullcontext() if is_last else self.folder.flushing_in_background():
                self._write(self.folder, trainer.state_dict(), step)
        self._note_saved(step)

    def _require_finite_parameters(self, trainer: Trainer) -> None:
        """A finite gradient can still make a weight overflow, and that must not replace a good checkpoint."""
        for name in non_finite_parameters(trainer.model):
            if name not in self._non_finite_at_start:
                raise RunError(
                    f"{name} is not finite after step {trainer.progress.step}, so nothing was saved. "
                    "Run again with --resume and a lower --lr."
                )

    def _write(self, folder: RunFolder, state: Checkpoint, step: int) -> None:
        # The weights go into up to three files, but leave the GPU only once.
        state["model"] = tree_map_only(Tensor, Tensor.cpu, state["model"])
        save_checkpoint(folder, state | {"run": self.description}, step, self.options.keep_checkpoints)
        folder.write(LAST_WEIGHTS, self._weights_file(state, "model"))
        if "ema" in state:
            folder.write(EMA_WEIGHTS, self._weights_file(state, "ema"))
        best = next(name for name in ("best", "ema", "model") if state.get(name) is not None)
        folder.write(BEST_WEIGHTS, self._weights_file(state, best))

    def _weights_file(self, state: Checkpoint, which: str) -> Iterator[bytes | memoryview]:
        weights = Weights(
            tensors=state[which],
            facts=self.facts,
            options=self.options.network_options(),
            data=self.description["data"],
            counters=state["counters"],
            frozen=state["frozen"],
        )
        return weights_file_chunks(weights)

    def _note_saved(self, step: int) -> None:
        self._saved_step = step
        self._saved_at = time.monotonic()
        self._is_overdue = False
