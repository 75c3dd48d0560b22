"""Files that cannot be used. A reader checks every file before it fails, so that one message can name them all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, listing
from .cache import Arrays, decode_readable


class BadFiles:
    """Collects the unusable files, each with the first cause that was found."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.causes: dict[str, str] = {}

    def add(self, file: object, cause: str) -> None:
        self.causes.setdefault(str(file), cause)

    def decode(
        self, files: Sequence[Any], decode: Callable[..., np.ndarray], **kwargs: Any
    ) -> tuple[Arrays, list[int]]:
        """Return the contents of the readable files and their indices in `files`. The others are recorded as bad."""
        arrays, failures = decode_readable(files, decode, **kwargs)
        for index, cause in failures.items():
            self.add(files[index], cause)
        readable = [index for index in range(len(files)) if index not in failures]
        return arrays, readable

    def survey(self, files: Sequence[Any], measure: Callable[..., np.ndarray], **kwargs: Any) -> dict[Any, list[Any]]:
        """Return `measure(file, **kwargs)`, a short list of numbers, for each readable file."""
        arrays, readable = self.decode(files, measure, **kwargs)
        return {files[index]: arrays[row].tolist() for row, index in enumerate(readable)}

    def settle(self, *left: int) -> None:
        """Raise if there are bad files, unless they may be skipped and every split has some samples `left`."""
        if not self.causes:
            return
        if self.skip and all(count > 0 for count in left):
            return
        fix = "Skipping them would leave nothing" if self.skip else "Mend or remove them, or pass --skip-bad"
        lines = [f"{file}: {cause}" for file, cause in self.causes.items()]
        raise DataError(f"Cannot use {len(self.causes)} file(s). {fix}:{listing(lines)}")
