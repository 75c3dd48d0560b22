"""Files that cannot be used. A reader goes through all that it finds, so that one message can name them all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, listing
from .cache import Arrays, decode_readable


class BadFiles:
    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.causes: dict[str, str] = {}

    def add(self, file: object, cause: str) -> None:
        self.causes.setdefault(str(file), cause)

    def decode(
        self, files: Sequence[Any], decode: Callable[..., np.ndarray], **settings: Any
    ) -> tuple[Arrays, list[int]]:
        """What the readable files hold, and their places among `files`."""
        arrays, faults = decode_readable(files, decode, **settings)
        for index, cause in faults.items():
            self.add(files[index], cause)
        return arrays, [index for index in range(len(files)) if index not in faults]

    def survey(self, files: Sequence[Any], measure: Callable[..., np.ndarray]) -> dict[Any, list[Any]]:
        """A few numbers for each readable file."""
        arrays, kept = self.decode(files, measure)
        return {files[index]: arrays[row].tolist() for row, index in enumerate(kept)}

    def settle(self, *left: int) -> None:
        """Raise, unless skipping was asked for and `left`, each part's number of samples, has no zero."""
        if self.causes and not (self.skip and all(left)):
            cure = "Skipping them would leave nothing" if self.skip else "Mend or remove them, or pass --skip-bad"
            faults = listing([f"{file}: {cause}" for file, cause in self.causes.items()])
            raise DataError(f"Cannot use {len(self.causes)} file(s). {cure}:{faults}")
