"""Measuring how much of a script's work is split. A few steps show it, and then the script runs unwatched."""

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from anyrank.trainers.invariance.splitting.whole_batch_mode import WholeBatchMode
from anyrank.trainers.invariance.splitting.work import Work
from anyrank.trainers.locations import SourceLocation, user_location

MEASURED_BACKWARDS = 3
MEASURED_CALLS = 200  # A script may have no backward pass, or a long validation before its first.


class Meter:
    def __init__(self, mode: WholeBatchMode) -> None:
        self.mode = mode
        self.work = Work(counts_all=False)
        self.is_on = False
        self.first_backward: SourceLocation | None = None
        self._backwards_left = MEASURED_BACKWARDS
        self._calls_left = MEASURED_CALLS
        self._revisions = 0

    def note_call(self, revisions: int) -> None:
        """Call this before each outermost call of a module, with the number of verdicts that have changed so far."""
        if revisions != self._revisions:
            self._revisions = revisions
            self._start_over()
        self._calls_left -= 1
        if torch._C._current_graph_task_id() < 0:
            self.switch(is_wanted=self._calls_left > 0 and self._backwards_left > 0)

    def note_backward(self) -> None:
        self.first_backward = self.first_backward or user_location()
        if not self.is_on and self._backwards_left == MEASURED_BACKWARDS:
            self._start_over()
        self._backwards_left -= 1

    def switch(self, *, is_wanted: bool) -> None:
        """The mode outlasts the script's `with` blocks, so it comes and goes only while none of them has a mode."""
        if is_wanted == self.is_on:
            return
        modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
        if is_wanted and not modes:
            _push_mode(self.mode)
        elif not is_wanted and modes == [self.mode]:
            _pop_mode()
        else:
            return
        self.is_on = is_wanted
        self.mode.work = self.work if is_wanted else None

    def _start_over(self) -> None:
        self.work = Work(counts_all=False)
        self.mode.work = self.work if self.is_on else None
        self._backwards_left = MEASURED_BACKWARDS
        self._calls_left = MEASURED_CALLS
