"""Logging to TensorBoard, through Accelerate's tracker. It gets the numbers in each row of metrics.jsonl."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from accelerate.tracking import TensorBoardTracker
from PIL.Image import Image

from ..checkpoint.run_folder import read_metrics
from .tracker_logger import TrackerLogger


class TensorBoardLogger(TrackerLogger):
    def start(self, folder: Path, run_id: str) -> str:
        log_dir = folder / self.name
        is_new = not log_dir.exists()

        # By now, a resumed run has dropped from metrics.jsonl the rows that its checkpoint does not count.
        # `purge_step` makes TensorBoard drop them too.
        earlier_rows = read_metrics(folder)
        last_kept_step = earlier_rows[-1]["step"] if earlier_rows else 0
        self.tracker = TensorBoardTracker(self.name, folder, purge_step=last_kept_step + 1)
        self.tracker.start()

        if is_new:
            self.tracker.store_init_configuration(self.hyperparameters())
            for row in earlier_rows:  # The run may have begun without TensorBoard.
                self.log(row)
        return f"tensorboard, in {log_dir}"

    def log_images(self, images: Mapping[str, Image], step: int) -> None:
        """These stay in the run's folder, as the report's pictures do, so they need no --wandb-images."""
        arrays = {f"pictures/{name}": np.array(image) for name, image in images.items()}
        self.tracker.log_images(arrays, step=step, dataformats="HWC")
