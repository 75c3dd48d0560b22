"""How everything that is not training attaches to the loop: saving, logging, profiling, guards and signals.

Subclass `Hook`, override the methods that you need, and add an instance to the list in `anyrank/job.py`. Every rank has
its own hooks, and calls them at the same moments, so a hook may use collectives.

Hooks are a part of anyrank, and serve every run. What serves one recipe belongs in its `callbacks` instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .batching.batch import Batch
from .errors import RunError
from .progress import Scores
from .recipe import Pictures

if TYPE_CHECKING:
    from .trainer import Trainer


@dataclass
class Outcome:
    """How a job has ended."""

    is_done: bool = False  # Whether the run is trained and tested.
    signal: int | None = None  # The signal that has stopped it.
    error: RunError | None = None
    val: Scores = field(default_factory=dict)
    pictures: Pictures = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        if self.signal:
            return "stopped"
        return "done" if self.is_done else "paused"


class Hook:
    """The hooks are called in the order of their list, except that `on_end` and `close` go backwards.

    `before_step` and `after_evaluation_batch` may raise `Pause`, if they do so on all ranks. The job then saves and
    ends. To warn, call `trainer.warn_once` or `trainer.warn`.
    """

    def on_start(self, trainer: "Trainer") -> None:
        """The trainer stands where the run left off, and is about to train."""

    def before_step(self, trainer: "Trainer", batch: Batch) -> None:
        """`batch` is this rank's share of the step `trainer.progress.step + 1`."""

    def after_step(self, trainer: "Trainer", totals: Scores, samples: int) -> None:
        """`totals` has each term's sum over the `samples` of the global batch. A GAN or a local rule has no "loss"."""

    def after_evaluation_batch(self, trainer: "Trainer") -> None:
        """Validation, a test or a probe has run one more batch."""

    def votes(self) -> dict[str, float]:
        """Return numbers to sum over the ranks, to agree on what only one of them knows, such as the time.

        They travel in the step's own all-reduce, so they cost nothing. Begin each name with a slash.
        """
        return {}

    def count_votes(self, totals: Mapping[str, float]) -> None:
        """Take the sums of all hooks' votes."""

    def heartbeat(self) -> None:
        """The job has made some progress, of whatever kind."""

    def on_row(self, trainer: "Trainer", val: Scores, *, ends_period: bool) -> None:
        """Log the steps since the last row. `ends_period` is false for the rows of --log-every."""

    def on_period_end(self, trainer: "Trainer", val: Scores, *, is_best: bool) -> None:
        """An epoch has ended, or a validation has."""

    def before_save(self, trainer: "Trainer") -> None:
        """The run is about to be saved."""

    def on_save(self, trainer: "Trainer", *, is_last: bool) -> None:
        """Save `trainer.state_dict()`. `is_last` says that the job ends afterwards."""

    def on_warning(self, rule: str, text: str) -> None:
        """`rule` is the warning's id."""

    def on_new_options(self, changes: Mapping[str, Any]) -> None:
        """The job has changed some options to save memory. A resumed run should have them too."""

    def summary(self) -> dict[str, Any]:
        """Return entries for summary.json."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as numbers, text or tensors. The checkpoint keeps the main rank's."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """This comes before `on_start`, and only if the checkpoint has some state of this class of hook."""

    def on_end(self, trainer: "Trainer", outcome: Outcome) -> None:
        """The run is saved. Setting `outcome.error` makes the job fail."""

    def close(self) -> None:
        """The job is over, perhaps through an exception on this rank alone. So use no collective here."""
