"""Dense frames of counts, turned into the lists of events that the event-driven kernel takes."""

import math

import numpy as np
import torch
from torch import Tensor

from .event_loops import Array, kernel

MAX_COUNT = 2**15 - 1  # Events are int16.


class DenseFrames:
    """Frames (time, batch, channels, height, width) in float32 or float64, as one row of cells for each frame."""

    def __init__(self, frames: Tensor) -> None:
        steps, batch, channels, self.height, self.width = frames.shape
        frames = frames.detach()
        # `row_numbers[sample, t]` is the row of a frame. So frames that lie batch first in memory need no copy.
        if frames.transpose(0, 1).is_contiguous():
            frames = frames.transpose(0, 1)
            self.row_numbers = np.arange(batch * steps).reshape(batch, steps)
        else:
            self.row_numbers = np.arange(steps * batch).reshape(steps, batch).T.copy()
        cells = math.prod((channels, self.height, self.width))
        self.rows = frames.contiguous().view(steps * batch, cells).numpy()

    def count_events(self, counts_per_unit: int) -> Array | None:
        """Return each recording's number of events, or None unless each cell is a count over `counts_per_unit`."""
        events_per_row = np.empty(len(self.rows), np.int64)
        if not _count_events(self.rows, self.rows.dtype.type(counts_per_unit), events_per_row):
            return None
        return events_per_row[self.row_numbers].sum(1)

    def list_events(self, counts_per_unit: int, most_events: int) -> Tensor:
        """Return int16 events (batch, 5, most_events), padded with zeros."""
        events = np.zeros((len(self.row_numbers), 5, most_events), np.int16)
        scale = self.rows.dtype.type(counts_per_unit)
        _list_events(self.rows, self.row_numbers, self.height, self.width, scale, events)
        return torch.from_numpy(events)


@kernel
def _count_events(rows: Array, scale: float, events_per_row: Array) -> bool:
    """Fill `events_per_row`, and return whether all cells are counts. The inner loop has no branch, for speed."""
    for row in range(len(rows)):
        num_events = 0
        num_misfits = 0
        for cell in range(rows.shape[1]):
            value = rows[row, cell]
            count = np.rint(value * scale)
            num_events += value != 0
            num_misfits += (count / scale != value) | (abs(count) > MAX_COUNT)
        if num_misfits:
            return False
        events_per_row[row] = num_events
    return True


@kernel
def _list_events(rows: Array, row_numbers: Array, height: int, width: int, scale: float, events: Array) -> None:
    # Looking up a cell's coordinates is faster than dividing for each event.
    all_cells = np.arange(rows.shape[1])
    channels = all_cells // (height * width)
    ys = all_cells // width % height
    xs = all_cells % width
    found = np.empty(rows.shape[1] + 1, np.uint32)
    for sample in range(len(row_numbers)):
        n = 0
        for t in range(row_numbers.shape[1]):
            values = rows[row_numbers[sample, t]]
            # Each cell is noted, and an empty one is overwritten by the next. A branch would often be mispredicted.
            num_found = 0
            for cell in range(len(values)):
                found[num_found] = cell
                num_found += values[cell] != 0
            for index in found[:num_found]:
                events[sample, 0, n] = t
                events[sample, 1, n] = channels[index]
                events[sample, 2, n] = ys[index]
                events[sample, 3, n] = xs[index]
                events[sample, 4, n] = np.rint(values[index] * scale)
                n += 1
