"""The hooks through which signals, the watchdog and the sharing of cores attach to the loop."""

from collections.abc import Mapping
from typing import Any

from anyrank.trainers.batching.batch import Batch
from anyrank.trainers.batching.workers import STOP_SIGNALS
from anyrank.trainers.errors import StopForSignal
from anyrank.trainers.hooks import Hook, Outcome
from anyrank.trainers.trainer import Trainer

from .busy_cores import CoreSharing
from .signals import StopRequest
from .watchdog import Watchdog

SIGNAL_VOTES = {f"/{stop_signal.name}": stop_signal for stop_signal in STOP_SIGNALS}


class StopOnSignal(Hook):
    """A signal may reach only some ranks, and at different moments. One vote makes all stop at the same step."""

    def __init__(self) -> None:
        self.request = StopRequest()
        self._agreed_signal: int | None = None

    def on_start(self, trainer: Trainer) -> None:
        self.request.listen()

    def votes(self) -> dict[str, float]:
        return {name: float(stop_signal == self.request.signal) for name, stop_signal in SIGNAL_VOTES.items()}

    def count_votes(self, totals: Mapping[str, float]) -> None:
        received = [stop_signal for name, stop_signal in SIGNAL_VOTES.items() if totals[name]]
        self._agreed_signal = received[0] if received else None

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        self._stop_if_agreed()

    def after_evaluation_batch(self, trainer: Trainer) -> None:
        self._stop_if_agreed()

    def _stop_if_agreed(self) -> None:
        if self._agreed_signal:
            raise StopForSignal(self._agreed_signal)


class WatchProgress(Hook):
    """Tells the watchdog that the job is alive. It has to come after the hook that saves."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog

    def on_start(self, trainer: Trainer) -> None:
        self.watchdog.expect_batches(trainer.options, is_training=True)
        trainer.distributed.barrier()  # The main rank may have waited for a tracker's server, which is no stall.
        self.watchdog.heartbeat()

    def heartbeat(self) -> None:
        self.watchdog.heartbeat()

    def before_save(self, trainer: Trainer) -> None:
        self.watchdog.is_saving = True

    def on_save(self, trainer: Trainer, *, is_last: bool) -> None:
        trainer.distributed.barrier()
        self.watchdog.heartbeat()
        self.watchdog.is_saving = False

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        self.watchdog.disable_timeout()  # The trackers may take a while to finish.


class ShareCores(Hook):
    def __init__(self, core_sharing: CoreSharing) -> None:
        self.core_sharing = core_sharing

    def on_start(self, trainer: Trainer) -> None:
        self.core_sharing.update()

    def heartbeat(self) -> None:
        self.core_sharing.update()

    def summary(self) -> dict[str, Any]:
        fewest = self.core_sharing.fewest_threads
        return {"fewest_threads": fewest} if fewest < self.core_sharing.most_threads else {}
