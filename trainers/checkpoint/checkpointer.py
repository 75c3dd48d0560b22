"""When to save and when to stop. Clocks and signals differ between the ranks, so the ranks vote on both."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from ..distributed.signals import STOP_SIGNALS, StopRequest
from ..options import Options
from .run_folder import BEST_WEIGHTS, EMA_WEIGHTS, LAST_WEIGHTS, RunFolder
from .serialization import Checkpoint, save_checkpoint
from .weights import Weights, weights_file_chunks

# The votes travel in the same all-reduce as a step's terms. The slash keeps their names apart.
OVERDUE_VOTE = "/overdue"
SIGNAL_VOTES = {f"/{stop_signal.name}": stop_signal for stop_signal in STOP_SIGNALS}


class Checkpointer:
    """Every rank has one, but only the main rank's has a `folder` and writes."""

    def __init__(
        self,
        options: Options,
        folder: RunFolder | None,
        description: Mapping[str, Any],
        facts: Mapping[str, Any],
        step: int,
    ) -> None:
        self.options = options
        self.folder = folder
        self.description = description
        self.facts = dict(facts)
        self.stop_request = StopRequest()
        self.stop_signal: signal.Signals | None = None  # The signal that all ranks have agreed to stop for.
        self._note_saved(step)

    def votes(self) -> dict[str, float]:
        """Return this rank's votes. One vote is enough to make all ranks save or stop."""
        minutes_since_save = (time.monotonic() - self._saved_at) / 60
        votes = {OVERDUE_VOTE: float(minutes_since_save > self.options.checkpoint_minutes)}
        for name, stop_signal in SIGNAL_VOTES.items():
            votes[name] = float(stop_signal == self.stop_request.signal)
        return votes

    def count_votes(self, totals: Mapping[str, float]) -> None:
        self._is_overdue = totals[OVERDUE_VOTE] > 0
        received = [stop_signal for name, stop_signal in SIGNAL_VOTES.items() if totals[name]]
        self.stop_signal = received[0] if received else None

    def is_due(self, step: int) -> bool:
        if step <= self._saved_step:
            return False
        every = self.options.checkpoint_every
        return self._is_overdue or (every is not None and step % every == 0)

    def save(self, get_state: Callable[[], Checkpoint], step: int, *, is_last: bool) -> None:
        """Write a checkpoint of `Trainer.state_dict()`, and then the files of the last and the best weights.

        Only a job's last save waits for the disk.
        """
        if self.folder:
            self.folder.wait_for_disk()
            with nullcontext() if is_last else self.folder.flushing_in_background():
                self._write(self.folder, get_state(), step)
        self._note_saved(step)

    def _write(self, folder: RunFolder, state: Checkpoint, step: int) -> None:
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
