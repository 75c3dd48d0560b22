"""The trackers of --log-with, on the main rank. One that fails stops neither training nor the others.

These are Accelerate's tracker classes, but they are called from here instead of through `accelerator.log`. That passes
on the first tracker's error, and leaves out the others. And `accelerator.end_training` waits without end for a server
that does not answer, and then destroys the process group, which a notebook still needs.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import LoggerType
from PIL.Image import Image

from ..errors import UsageError
from ..options import Options
from .tensorboard_logger import TensorBoardLogger
from .tracker_logger import TrackerLogger
from .wandb_logger import WandbLogger

NO_TRACKER = "none"
SPECIAL_LOGGERS: dict[str, type[TrackerLogger]] = {"wandb": WandbLogger, "tensorboard": TensorBoardLogger}


def require_trackers(log_with: Sequence[str]) -> list[str]:
    """Return each tracker's name once, and refuse those that are unknown or not installed. This imports none."""
    names = list(dict.fromkeys(log_with))
    if names == [NO_TRACKER]:
        return []
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in names:
        if name == NO_TRACKER:
            raise UsageError(f"--log-with {NO_TRACKER} means no tracker, so give it alone or leave it out.")
        if name not in LOGGER_TYPE_TO_CLASS:
            choices = ", ".join(sorted(LOGGER_TYPE_TO_CLASS))
            raise UsageError(f"There is no tracker {name!r}. --log-with takes {choices}, or {NO_TRACKER}.")
        # A tracker class that the user has registered with Accelerate is no LoggerType, and needs no package.
        if name in LoggerType and name not in installed:
            package = "'anyrank[tensorboard]'" if name == "tensorboard" else name
            raise UsageError(f"--log-with {name} needs a package that is not installed: pip install {package}")
    return names


class Trackers:
    """Passes each call on to every tracker that is open. Until `start`, none is."""

    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self.options = options
        self.warn = warn
        self.names = require_trackers(options.log_with)
        self._open: dict[str, TrackerLogger] = {}

    def start(self, folder: Path, run_id: str) -> dict[str, str]:
        """Open the trackers, and return the console's labelled lines on where the metrics go."""
        places = {}
        for name in self.names:
            logger = SPECIAL_LOGGERS.get(name, TrackerLogger)(name, self.options, self.warn)
            places[name] = "failed" if name == "wandb" else f"{name} (failed)"
            with self._warn_on_error(logger):
                places[name] = logger.start(folder, run_id)
                if logger.tracker is not None:
                    self._open[name] = logger
        wandb_place = places.pop("wandb", "")
        return {"wandb": wandb_place, "trackers": "; ".join(places.values())}

    def log(self, row: Mapping[str, Any]) -> None:
        self._for_each(lambda logger: logger.log(row))

    def log_warnings(self, warnings: list[str]) -> None:
        self._for_each(lambda logger: logger.log_warnings(warnings))

    def log_images(self, images: Mapping[str, Image], step: int) -> None:
        self._for_each(lambda logger: logger.log_images(images, step))

    def finish(self, summary: Mapping[str, Any], timeout: float) -> None:
        """Close the trackers. For those that finish in a thread, wait at most `timeout` seconds in all."""

        def close(logger: TrackerLogger) -> None:
            with self._warn_on_error(logger):
                logger.finish(summary)

        loggers = list(self._open.values())
        self._open = {}
        threads = {}
        for logger in loggers:
            if logger.finishes_in_a_thread(summary["status"]):
                threads[logger.name] = threading.Thread(target=close, args=[logger], daemon=True)
                threads[logger.name].start()
            else:
                close(logger)

        deadline = time.monotonic() + timeout
        for name, thread in threads.items():
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                fix = " `wandb sync` uploads what it has written." if name == "wandb" else ""
                self.warn(f"{name} did not finish in time.{fix}")

    def _for_each(self, call: Callable[[TrackerLogger], None]) -> None:
        for name in self.names:
            logger = self._open.get(name)
            if logger:
                with self._warn_on_error(logger):
                    call(logger)

    @contextmanager
    def _warn_on_error(self, logger: TrackerLogger) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(logger.name, None)  # This comes first, since the warning goes to the open trackers too.
            self.warn(f"{logger.name} failed, and the run goes on without it: {error}")
