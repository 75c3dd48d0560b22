"""What the terminal shows: one progress bar, or plain lines when the output goes to a file."""

import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from ..errors import write_line

SECONDS_BETWEEN_REFRESHES = 0.1
SECONDS_BETWEEN_LINES = 30
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n}/{total}{postfix}"
FORMAT_WITHOUT_TOTAL = "{desc} step {n}{postfix}"


class Console:
    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._speed_text = ""
        self._refreshed_at = -math.inf

    def start(self, step: int, total_steps: int | None) -> None:
        """A stream without a length has no `total_steps`."""
        self._first_step = step
        self._total_steps = total_steps
        self._started_at = time.monotonic()
        self._printed_at = self._started_at
        if can_show_progress_bar():
            bar_format = BAR_FORMAT if total_steps else FORMAT_WITHOUT_TOTAL
            self._bar = tqdm(
                total=total_steps, initial=step, file=sys.stdout, bar_format=bar_format, dynamic_ncols=True, leave=False
            )

    def is_refresh_due(self) -> bool:
        return time.monotonic() - self._refreshed_at > SECONDS_BETWEEN_REFRESHES

    def show_step(self, step: int, title: str, loss: float, samples_per_second: float) -> None:
        now = time.monotonic()
        self._refreshed_at = now
        self._speed_text = f"{samples_per_second:.0f} samples/s"
        step_text = f"step {step}"
        if self._total_steps:
            seconds_per_step = (now - self._started_at) / (step - self._first_step)
            time_left = tqdm.format_interval(seconds_per_step * max(0, self._total_steps - step))
            self._speed_text += f", {time_left} left"
            step_text += f"/{self._total_steps}"

        if self._bar is not None:
            self._bar.set_description_str(title, refresh=False)
            self._bar.set_postfix_str(_join(", ", _format_loss(loss), self._speed_text), refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._printed_at > SECONDS_BETWEEN_LINES:
            self.print(_join("  ", title, step_text, _format_loss(loss), self._speed_text))

    def show_epoch(self, title: str, losses: Mapping[str, float], val: Mapping[str, float], is_best: bool) -> None:
        columns = [title, ", ".join(f"{name} {value:.4f}" for name, value in losses.items())]
        if val:
            mark = " (best)" if is_best else ""
            columns.append(f"| val {format_scores(val)}{mark}")
        if self._speed_text and self._bar is None:
            columns.append(f"| {self._speed_text}")
        self.print(_join("  ", *columns))

    def print_labelled(self, lines: Mapping[str, object]) -> None:
        """Print each line that is not empty after its label."""
        self.print("\n".join(f"{label:8} {text}" for label, text in lines.items() if text))

    def print(self, text: str) -> None:
        write_line(text, sys.stdout)
        self._printed_at = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def can_show_progress_bar() -> bool:
    """This asks stdout and not stderr, which `accelerate launch` turns into a pipe."""
    in_notebook = "ipykernel" in type(sys.stdout).__module__
    return sys.stdout.isatty() or in_notebook or "ANYRANK_BAR" in os.environ


def format_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _format_loss(loss: float) -> str:
    return "" if math.isnan(loss) else f"loss {loss:.4f}"  # A local rule need not have a loss.


def _join(separator: str, *texts: str) -> str:
    return separator.join(text for text in texts if text)
