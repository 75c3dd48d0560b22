"""Logging to wandb, through Accelerate's tracker. It never prompts, and its failures never stop training."""

import netrc
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from accelerate import Accelerator
from accelerate.tracking import WandBTracker
from PIL.Image import Image

from ..options import Options


class WandbLogger:
    """One wandb run for the job, on the main rank."""

    def __init__(self, accelerator: Accelerator, warn: Callable[[str], None]) -> None:
        self.accelerator = accelerator
        self.warn = warn
        self.run: Any = None

    def start(self, options: Options, folder: Path, run_id: str) -> str:
        """Open the wandb run, and return a line that says where the metrics go."""
        if options.wandb == "disabled":
            return "disabled"
        with self._warn_on_error():
            import wandb

            settings = wandb.setup(wandb.Settings(silent=True, console="off", init_timeout=30)).settings
            mode = options.wandb or settings.mode
            if mode == "disabled":
                return "disabled"
            reason = ""
            if mode == "online" and not _has_login(settings):
                mode = "offline"
                reason = " (no login)"

            project = options.wandb_project or settings.project or "anyrank"
            try:
                self._open(project, mode, options, folder, run_id)
            except wandb.Error as error:
                if mode == "offline":
                    raise
                self.warn(f"wandb cannot go online, so it stays offline: {error}")
                self._open(project, "offline", options, folder, run_id)
            return f"offline{reason}, in {folder / 'wandb'}" if self.run.offline else self.run.url
        return "failed"

    def log(self, row: Mapping[str, Any]) -> None:
        if self.run:
            with self._warn_on_error():
                # The step is a column of the row. With `step=`, wandb would drop the rows that a resumed run repeats.
                self.accelerator.log(dict(row))

    def log_warnings(self, warnings: list[str]) -> None:
        if self.run:
            with self._warn_on_error():
                self.run.summary.update({"warnings": warnings})

    def log_images(self, images: Mapping[str, Image]) -> None:
        if self.run:
            with self._warn_on_error():
                import wandb

                self.accelerator.log({f"pictures/{name}": wandb.Image(image) for name, image in images.items()})

    def finish(self, summary: Mapping[str, Any], timeout: float) -> None:
        """Close the wandb run, but wait at most `timeout` seconds for that."""

        def close(run: Any) -> None:
            with self._warn_on_error():
                run.summary.update({key: summary[key] for key in ("status", "val", "test", "warnings")})
                run.finish(exit_code=int(summary["status"] == "failed"))

        if self.run:
            thread = threading.Thread(target=close, args=[self.run], daemon=True)
            thread.start()
            thread.join(timeout)
            if thread.is_alive():
                self.warn("wandb did not finish in time. `wandb sync` uploads what it has written.")
            self.run = None

    def _open(self, project: str, mode: str, options: Options, folder: Path, run_id: str) -> None:
        tracker = WandBTracker(
            project,
            mode=mode,
            dir=folder,
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            config=options.stored(),
            reinit="create_new",  # A wandb run that the user's program has open is neither ended nor written to.
            resume="allow" if mode == "online" else None,
        )
        self.accelerator.log_with = [tracker]
        self.accelerator.trackers = []
        self.accelerator.init_trackers(project)
        self.run = tracker.run
        self.run.define_metric("*", step_metric="step")

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            self.warn(f"wandb failed, and the run goes on without it: {error}")


def _has_login(settings: Any) -> bool:
    """Look for a login where wandb would. Asking wandb itself would prompt, or rewrite the user's settings."""
    if settings.api_key or settings.identity_token_file:
        return True
    host = urlsplit(settings.base_url).netloc
    for file in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, netrc.NetrcParseError):
            return host in netrc.netrc(Path(file).expanduser()).hosts
    return False
