"""Where a run stands. It is the same on every rank. Checkpoints store it as JSON, so its field names are format."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Scores = dict[str, float]


@dataclass
class Progress:
    step: int = 0  # Finished optimizer steps, over all phases.
    epoch: int = 0  # Finished epochs, over all phases.
    phase: int = 0  # The index of the current phase.
    phase_epoch: int = 0  # Finished epochs of the current phase.
    batch: int = 0  # Finished batches of the current epoch.
    has_finished_batches: bool = False  # Whether the current epoch's last batch is among them.
    phase_start: int = 0  # The step at which the current phase began.
    is_stopped_by_callback: bool = False

    rows: int = 0  # Rows written to metrics.jsonl.
    unlogged: Scores = field(default_factory=dict)  # Each term's sum over the samples since the latest row.
    unlogged_samples: int = 0
    unlogged_counts: dict[str, int] = field(default_factory=dict)  # The samples of terms that not every step has.
    from_callbacks: Scores = field(default_factory=dict)  # What callbacks have logged since the latest row.

    val: Scores = field(default_factory=dict)  # The scores of the best validation, or of the latest if none is best.
    best_epoch: int | None = None
    best_step: int | None = None
    validated_step: int = 0  # The step after which the latest validation was finished.
    validations_since_best: int | None = None
    test: Scores | None = None
    has_outdated_scores: bool = False  # Whether `val` and `test` were measured in a way that has been corrected.
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))  # The main rank's is the id of the wandb run.
    changes: list[str] = field(default_factory=list)  # Notes on options that were changed on resuming.
    optimizers: dict[str, Any] = field(default_factory=dict)  # The settings of those that have been used so far.
    findings: dict[str, str] = field(default_factory=dict)  # What the guards have found, each under a key.

    @property
    def phase_step(self) -> int:
        """Finished steps of the current phase."""
        return self.step - self.phase_start

    def count_step(self, sums: Mapping[str, float], samples: int, *, has_all_terms: bool = True) -> None:
        """A step without all terms may have skipped an update. That should not lower the update's logged mean."""
        self.step += 1
        self.batch += 1
        self.test = None  # A finished run that trains on has to be tested again.
        for name, value in sums.items():
            self.unlogged[name] = self.unlogged.get(name, 0.0) + value
            if not has_all_terms:
                self.unlogged_counts[name] = self.unlogged_counts.get(name, 0) + samples
        self.unlogged_samples += samples

    def training_means(self) -> Scores:
        means = {}
        for name, value in self.unlogged.items():
            means[name] = value / self.unlogged_counts.get(name, self.unlogged_samples)
        return means | self.from_callbacks

    def count_row(self) -> None:
        self.rows += 1
        self.unlogged = {}
        self.unlogged_samples = 0
        self.unlogged_counts = {}
        self.from_callbacks = {}

    def count_validation(self, val: Scores, monitor: str | None, maximize: bool) -> bool:
        """Note the scores of a validation in the current epoch, and return whether they are the phase's best."""
        self.validated_step = self.step
        best_so_far = (-math.inf, 0.0) if self.best_epoch is None else _ranking(self.val, monitor, maximize)
        is_best = _ranking(val, monitor, maximize) > best_so_far
        if is_best:
            self.best_epoch = self.epoch + 1
            self.best_step = self.step
            self.validations_since_best = 0
        elif self.validations_since_best is not None:
            self.validations_since_best += 1
        if is_best or self.best_epoch is None:
            self.val = val
        return is_best

    def count_epoch(self) -> None:
        self.epoch += 1
        self.phase_epoch += 1
        self.batch = 0
        self.has_finished_batches = False

    def should_stop_early(self, patience: int | None) -> bool:
        if self.is_stopped_by_callback:
            return True
        if patience is None or self.validations_since_best is None:
            return False
        return self.validations_since_best >= patience

    def is_done(self, epochs_of_phases: Sequence[int], patience: int | None) -> bool:
        """Whether the run has been tested, and has no step left to take."""
        has_ended_phase = self.phase_epoch >= epochs_of_phases[self.phase] or self.should_stop_early(patience)
        is_last_phase = self.phase + 1 == len(epochs_of_phases) or self.is_stopped_by_callback
        return self.test is not None and has_ended_phase and is_last_phase

    def enter_next_phase(self) -> None:
        self.phase += 1
        self.phase_epoch = 0
        self.phase_start = self.step
        self.best_epoch = None
        self.best_step = None
        self.validations_since_best = None


def _ranking(scores: Scores, monitor: str | None, maximize: bool) -> tuple[float, float]:
    """A larger result means a better epoch. Accuracies often tie, and then the lower loss decides."""
    score = scores.get(monitor or "", math.nan)
    return (score if maximize else -score), -scores.get("loss", 0)
