"""Logging to any one of Accelerate's trackers. TensorBoard and wandb have subclasses that do more."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from PIL.Image import Image

from ..options import Options

PROJECT = "anyrank"


class TrackerLogger:
    """Its methods may raise anything. `Trackers` catches that, and goes on without this tracker."""

    def __init__(self, name: str, options: Options, warn: Callable[[str], None]) -> None:
        self.name = name
        self.options = options
        self.warn = warn
        self.tracker: Any = None

    def start(self, folder: Path, run_id: str) -> str:
        """Open the tracker, and return a few words on where the metrics go."""
        tracker_class = LOGGER_TYPE_TO_CLASS[self.name]
        if tracker_class.requires_logging_directory:
            self.tracker = tracker_class(PROJECT, str(folder / self.name))
        else:
            self.tracker = tracker_class(PROJECT)
        self.tracker.start()
        self.tracker.store_init_configuration(self.hyperparameters())
        return self.name

    def hyperparameters(self) -> dict[str, Any]:
        """Return the options as numbers and text, since not every tracker takes lists or None."""
        values = {}
        for name, value in self.options.for_trackers().items():
            if isinstance(value, int | float | str):
                values[name] = value
            elif isinstance(value, list):
                values[name] = " ".join(map(str, value))
            elif value is not None:
                values[name] = str(value)
        return values

    def log(self, row: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
        step = numbers.pop("step")
        self.tracker.log(numbers, step=step)

    def log_warnings(self, warnings: list[str]) -> None:
        """Accelerate's trackers have no common place for warnings."""

    def log_images(self, images: Mapping[str, Image], step: int) -> None:
        """Pictures may show private data, so they are not sent to a tracker that may have a server."""

    def finish(self, summary: Mapping[str, Any]) -> None:
        self.tracker.finish()

    def finishes_in_a_thread(self, status: str) -> bool:
        """Whether `finish` runs in another thread, so that the job need not wait for it without end.

        MLflow can end its run only in the thread that started it. So this is only for a job that must leave quickly.
        """
        return status in ("stopped", "failed")
