"""Watching which branches of the user's code run, and which of its lines draw from NumPy or `random`."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..batching.rng import host_generator_checksums
from ..locations import SourceLocation, is_user_frame


class BranchCoverage:
    """A context that records which instructions of the user's code run, and which functions they call."""

    def __init__(self) -> None:
        self.instructions: set[object] = set()
        self.host_rng_lines: list[SourceLocation] = []  # The user's lines that draw from NumPy or `random`.

    def __enter__(self) -> None:
        self._previous_line: SourceLocation | None = None
        self._rng_state = host_generator_checksums()
        self._outer_tracer = sys.gettrace()
        sys.settrace(self._trace)

    def __exit__(self, *_exception: object) -> None:
        sys.settrace(self._outer_tracer)

    def _trace(self, frame: FrameType, event: str, _arg: Any) -> Callable[..., Any] | None:
        self.instructions.add((frame.f_code, frame.f_lasti))
        if event == "call" and not is_user_frame(frame):
            return None
        frame.f_trace_opcodes = True  # A branch may lie within one line.
        if event != "opcode":
            rng_state = host_generator_checksums()
            if rng_state != self._rng_state and self._previous_line:
                self.host_rng_lines.append(self._previous_line)
            self._rng_state = rng_state
            self._previous_line = SourceLocation(frame.f_code.co_filename, frame.f_lineno)
        return self._trace
