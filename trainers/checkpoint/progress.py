"""Where a run stands. It is the same on every rank. Checkpoints store it as JSON, so its field names are format."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

Scores = dict[str, float]


@dataclass
class Progress:
    step: int = 0  # Finished optimizer steps, over all phases.
    epoch: int = 0  # Finished epochs, over all phases.
    phase: int = 0  # The index of the current phase.
    phase_epoch: int = 0  # Finished epochs of the current phase.
    batch: int = 0  # Finished batches of the current epoch.

    rows: int = 0  # Rows written to metrics.jsonl.
    unlogged: Scores = field(default_factory=dict)  # Each term's sum over the samples since the latest row.
    unlogged_samples: int = 0

    val: Scores = field(default_factory=dict)  # The scores of the best epoch, or of the latest if none is best.
    best_epoch: int | None = None
    test: Scores | None = None
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))  # The main rank's is the id of the wandb run.
    changes: list[str] = field(default_factory=list)  # Notes on options that were changed on resuming.
    findings: dict[str, str] = field(default_factory=dict)  # What the guards have found, each under a key.

    def count_step(self, sums: Mapping[str, float], samples: int) -> None:
        self.step += 1
        self.batch += 1
        self.test = None  # A finished run that trains on has to be tested again.
        for name, value in sums.items():
            self.unlogged[name] = self.unlogged.get(name, 0.0) + value
        self.unlogged_samples += samples

    def training_means(self) -> Scores:
        return {name: value / self.unlogged_samples for name, value in self.unlogged.items()}

    def count_row(self) -> None:
        self.rows += 1
        self.unlogged = {}
        self.unlogged_samples = 0

    def count_epoch(self, val: Scores, monitor: str | None, maximize: bool) -> bool:
        """Close an epoch with the validation scores `val`, and return whether it is the phase's best so far."""
        self.epoch += 1
        self.phase_epoch += 1
        self.batch = 0

        best_so_far = (-math.inf, 0.0) if self.best_epoch is None else _ranking(self.val, monitor, maximize)
        is_best = _ranking(val, monitor, maximize) > best_so_far
        if is_best:
            self.best_epoch = self.epoch
        if is_best or self.best_epoch is None:
            self.val = val
        return is_best

    def should_stop_early(self, patience: int | None) -> bool:
        if patience is None or self.best_epoch is None:
            return False
        return self.epoch - self.best_epoch >= patience

    def enter_next_phase(self) -> None:
        self.phase += 1
        self.phase_epoch = 0
        self.best_epoch = None


def _ranking(scores: Scores, monitor: str | None, maximize: bool) -> tuple[float, float]:
    """A larger result means a better epoch. Accuracies often tie, and then the lower loss decides."""
    score = scores.get(monitor or "", math.nan)
    return (score if maximize else -score), -scores.get("loss", 0)
