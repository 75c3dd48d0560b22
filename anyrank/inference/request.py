"""What the user has asked `anyrank predict` to do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyrank.data.files.bad_files import BadFiles
from anyrank.trainers import UsageError, warn


@dataclass(frozen=True)
class PredictRequest:
    inputs: Sequence[str]  # Files, folders or archives.
    out: Path
    bad_files: BadFiles  # Collects the inputs that cannot be used.
    overwrite: bool
    overlays: bool
    postprocess: int
    given_flags: Collection[str] = ()  # The options that the user gave now, as opposed to the run's stored ones.

    def require_new(self, files: Collection[Path]) -> None:
        """Call this before writing anything, so that no result is replaced by accident."""
        existing = [file for file in files if file.exists()]
        if existing and not self.overwrite:
            raise UsageError(
                f"{len(existing)} file(s) exist, such as {existing[0]}. Choose another --out, or pass --overwrite."
            )

    def report_bad_files(self, usable_count: int) -> None:
        """Refuse the inputs if some cannot be used, or with --skip-bad warn of each of those."""
        self.bad_files.settle(usable_count)
        for file, cause in self.bad_files.causes.items():
            warn(f"Skipped {file}: {cause}")

    def without_bad_files(self, names: dict[Any, Path]) -> dict[Any, Path]:
        usable = {file: name for file, name in names.items() if str(file) not in self.bad_files.causes}
        self.report_bad_files(len(usable))
        return usable
