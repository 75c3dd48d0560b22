"""Logging to wandb, through Accelerate's tracker. It never prompts, and goes offline if it cannot go online."""

import math
import netrc
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from accelerate.tracking import WandBTracker
from PIL.Image import Image

from .tracker_logger import PROJECT, TrackerLogger

SEND_SECONDS = 1.0
# By default, wandb also sends the command line, paths, the names of the host and the user, and the git remote.
SEND_NO_METADATA: dict[str, Any] = {
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "save_code": False,
    "host": "hidden",
}


class WandbLogger(TrackerLogger):
    """One wandb run for the job. If wandb is disabled, `tracker` stays None."""

    _unsent_rows: tuple[dict[str, Any], ...] = ()
    _sent_at = -math.inf

    def start(self, folder: Path, run_id: str) -> str:
        if self.options.wandb == "disabled":
            return "disabled"
        import wandb

        settings = wandb.setup(wandb.Settings(silent=True, console="off", init_timeout=30)).settings
        mode = self.options.wandb or settings.mode
        if mode == "disabled":
            return "disabled"
        reason = ""
        if mode == "online" and not _has_login(settings):
            mode = "offline"
            reason = " (no login)"

        project = self.options.wandb_project or settings.project or PROJECT
        try:
            self._open(project, mode, folder, run_id)
        except wandb.Error as error:
            if mode == "offline":
                raise
            self.warn(f"wandb cannot go online, so it stays offline: {error}")
            self._open(project, "offline", folder, run_id)
        run = self.tracker.run
        return f"offline{reason}, in {folder / 'wandb'}" if run.offline else run.url

    def log(self, row: Mapping[str, Any]) -> None:
        """Rows that come quickly are sent together, which takes a fraction of the time."""
        self._unsent_rows += (dict(row),)
        if time.monotonic() >= self._sent_at + SEND_SECONDS:
            self._send_rows()

    def _send_rows(self) -> None:
        rows = self._unsent_rows
        self._unsent_rows = ()
        self._sent_at = time.monotonic()
        for row in rows:
            # The step is a column of the row. With `step=`, wandb would drop the rows that a resumed run repeats.
            self.tracker.log(row)

    def log_warnings(self, warnings: list[str]) -> None:
        self.tracker.run.summary.update({"warnings": warnings})

    def log_images(self, images: Mapping[str, Image], step: int) -> None:
        if self.options.wandb_images:
            import wandb

            self._send_rows()
            self.tracker.log({f"pictures/{name}": wandb.Image(image) for name, image in images.items()})

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._send_rows()
        run = self.tracker.run
        run.summary.update(dict(summary))
        run.finish(exit_code=int(summary["status"] == "failed"))

    def finishes_in_a_thread(self, status: str) -> bool:
        """wandb would wait without end for a server that does not answer."""
        return True

    def _open(self, project: str, mode: str, folder: Path, run_id: str) -> None:
        import wandb

        self.tracker = WandBTracker(
            project,
            mode=mode,
            dir=folder,
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            config=self.options.for_trackers(),
            settings=wandb.Settings(**SEND_NO_METADATA),
            reinit="create_new",  # A wandb run that the user's program has open is neither ended nor written to.
            resume="allow",  # Offline, this makes `wandb sync` add each job to the run instead of replacing it.
        )
        self.tracker.start()
        self.tracker.run.define_metric("*", step_metric="step")


def _has_login(settings: Any) -> bool:
    """Look for a login where wandb would. Asking wandb itself would prompt, or rewrite the user's settings."""
    if settings.api_key or settings.identity_token_file:
        return True
    host = urlsplit(settings.base_url).netloc
    for file in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, netrc.NetrcParseError):
            return host in netrc.netrc(Path(file).expanduser()).hosts
    return False
