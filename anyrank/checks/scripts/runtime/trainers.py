"""Shortening the loops of Lightning and of the Hugging Face Trainer, so that they validate, save and end.

Both count batches to decide when to validate, and would never get there with a DataLoader that ends early.
"""

import itertools
import time
from functools import partial
from types import ModuleType
from typing import Any

from anyrank.checks.scripts.records import Shorten
from anyrank.scripts.patching import when_imported, wrap

from .loaders import STEPS_OF_AN_EPOCH
from .process_group import process_group
from .recorder import recorder
from .training import training

FEWEST_EPOCHS = 2
SHARE_OF_THE_TIMEOUT = 1 / 8

_decision_numbers = itertools.count()


def install() -> None:
    if recorder.settings.shorten == Shorten.NOTHING:
        return
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", partial(_wrap_trainer, "fit", _shorten_lightning))
    when_imported("transformers.trainer", partial(_wrap_trainer, "train", _shorten_transformers))


def _wrap_trainer(method: str, shorten: Any, library: ModuleType) -> None:
    def train(real: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.record.was_shortened = True
        shorten(library, trainer, _EpochCounter())
        with training.without_step_limit():
            return real(trainer, *args, **kwargs)

    wrap(library.Trainer, method, train)


class _EpochCounter:
    def __init__(self) -> None:
        self.epochs = 0
        self.deadline = time.monotonic() + SHARE_OF_THE_TIMEOUT * recorder.settings.timeout

    def was_last(self) -> bool:
        """Call this at the end of each epoch. The first rank to get here decides for all."""
        self.epochs += 1
        if self.epochs < FEWEST_EPOCHS or recorder.settings.shorten != Shorten.ALL_LOOPS:
            return False
        has_enough = training.optimizer_steps >= recorder.settings.max_steps or time.monotonic() > self.deadline
        if process_group.store is None:
            return has_enough
        return process_group.store.compare_set(f"enough/{next(_decision_numbers)}", "", str(has_enough)) == b"True"


def _shorten_lightning(library: ModuleType, trainer: Any, counter: _EpochCounter) -> None:
    class StopEarly(library.Callback):  # type: ignore[name-defined]
        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if counter.was_last():
                trainer.should_stop = True
                trainer.fit_loop.min_epochs = None
                trainer.fit_loop.epoch_loop.min_steps = None

    batches = STEPS_OF_AN_EPOCH * trainer.accumulate_grad_batches + 1  # The last one is the DataLoader's last.
    if isinstance(trainer.limit_train_batches, float) or trainer.limit_train_batches > batches:
        trainer.limit_train_batches = batches
    trainer.val_check_interval = 1.0
    trainer.check_val_every_n_epoch = 1
    trainer.callbacks.insert(0, StopEarly())


def _shorten_transformers(library: ModuleType, trainer: Any, counter: _EpochCounter) -> None:
    class EndEachEpoch(library.TrainerCallback):  # type: ignore[name-defined]
        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
            control.should_training_stop |= counter.was_last()

    trainer.add_callback(EndEachEpoch())
