"""Event-camera recordings, from `[PART/]CLASS/FILE`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import demo
from .errors import DataError, tally
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.folders import class_folders, number_classes
from .files.sources import EVENT_SETS, locate
from .formats.event_files import READERS, is_recording, read_events
from .formats.images import Size
from .parts import Parts, Samples, digest, split

MOST_IN_A_COLUMN = 2**15 - 1


class EventLists(Samples):
    """Pairs of int16 events (5, n) and a label. The rows are frame, polarity, y, x and count, and zeros pad them."""

    def __init__(self, events: Arrays, labels: np.ndarray, names: Sequence[str], shape: tuple[int, ...]) -> None:
        super().__init__(names, digest(events.contents, labels, shape))
        self.events, self.labels, self.shape = events, labels, shape
        self.longest = int(np.diff(events.ends, prepend=0).max()) // 5

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        events, label = self.plain(index)
        return F.pad(events, (0, self.longest - events.shape[1])), label

    def plain(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.events[row := self.rows[index]]).view(5, -1), int(self.labels[row])

    def unseeded_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[list(indices)]
        lists = [self.events[row].reshape(5, -1) for row in rows]
        return torch.from_numpy(padded(lists)), torch.from_numpy(self.labels[rows])


class Recordings(Samples):
    """Pairs of event counts (time, polarity, height, width) and a label. They stay sparse until asked for."""

    def __init__(self, events: Arrays, labels: np.ndarray, names: Sequence[str], shape: tuple[int, ...]) -> None:
        super().__init__(names, digest(events.contents, labels, shape))
        self.events, self.labels, self.shape = events, labels, shape

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        *places, amounts = self.events[row := self.rows[index]].reshape(5, -1)
        counts = np.bincount(np.ravel_multi_index(places, self.shape), amounts, np.prod(self.shape))
        return torch.from_numpy(counts.astype(np.float32)).view(self.shape), int(self.labels[row])


@dataclass(frozen=True)
class EventParts(Parts):
    sensor: Size = (0, 0)  # before binning

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | {"sensor": list(self.sensor)}


def load_events(
    data: str | Path | None,
    *,
    time_steps: int = 30,
    sensor: Size | None = None,
    size: Size | None = None,
    classes: Sequence[str] | None = None,
    sparse: bool = False,
    val_fraction: float = 0.1,
    seed: int = 0,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder or a named set, or without `data` the demo set. Samples are frames or, if `sparse`, lists.

    `sensor` defaults to the events' extent, and is binned down to `size`.
    """
    bad_files, notes = BadFiles(skip_bad), dict[str, str]()
    if data is None:
        sensor = sensor or (34, 34)
        drawn, binning = demo.moving_digits(sensor), _binning(time_steps, sensor, size)
        events = {part: Arrays.of([bin_events(*each, **binning) for each in own]) for part, (own, _) in drawn.items()}
        named = {part: {f"demo {part}[{n}]": str(y) for n, y in enumerate(own)} for part, (_, own) in drawn.items()}
    else:
        files = class_folders(locate(data, EVENT_SETS), is_recording, READERS, classes)
        sensor, notes = survey_recordings([file for own in files.values() for file in own], sensor, bad_files)
        named = {
            part: {str(f): y for f, y in own.items() if str(f) not in bad_files.causes} for part, own in files.items()
        }
        bad_files.settle(*map(len, named.values()))
        binning = _binning(time_steps, sensor, size)
        events = {part: decode_once(list(map(Path, own)), decode_recording, **binning) for part, own in named.items()}

    labels, classes = number_classes({part: own.values() for part, own in named.items()}, classes, data)
    shape, kind = (time_steps, 2, *(size or sensor)), EventLists if sparse else Recordings
    found = {part: kind(events[part], labels[part], list(own), shape) for part, own in named.items()}
    name = "demo set of generated moving digits" if data is None else data
    binned = f" (binned from {sensor[0]}x{sensor[1]})" * (shape[2:] != sensor)
    description = f"{name}: {time_steps} frames of {shape[2]}x{shape[3]} events{binned}, {len(classes)} classes"
    return EventParts(*split(found, val_fraction, seed), shape, classes, description, notes, bad_files.causes, sensor)


def survey_recordings(files: Sequence[Path], sensor: Size | None, bad_files: BadFiles) -> tuple[Size, dict[str, str]]:
    """The sensor and notes. Recordings that reach beyond a given `sensor` are rejected."""
    measures = bad_files.survey(files, _measure)
    heights, widths, counts = zip(*(measures.values() or [[1, 1, 0]]), strict=True)
    sensor = sensor or (max(heights), max(widths))
    for file, (height, width, _) in measures.items():
        if height > sensor[0] or width > sensor[1]:
            bad_files.add(file, f"its events span {height}x{width} pixels, but the sensor has {sensor[0]}x{sensor[1]}")
    sizes = tally(f"{height}x{width}" for height, width in zip(heights, widths, strict=True))
    return sensor, {"sizes": sizes, "events": f"{min(counts):,} to {max(counts):,} in a recording"}


def padded(lists: Sequence[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(lists), 5, max(each.shape[1] for each in lists)), np.int16)
    for columns, events in zip(batch, lists, strict=True):
        columns[:, : events.shape[1]] = events
    return batch


def decode_recording(file: Path, **binning: Any) -> np.ndarray:
    return bin_events(*read_events(file), **binning)


def _measure(file: Path) -> np.ndarray:
    x, y, _, _ = read_events(file)
    return np.array([y.max() + 1, x.max() + 1, len(x)])


def _binning(steps: int, sensor: Size, size: Size | None) -> dict[str, Any]:
    if size and (size[0] > sensor[0] or size[1] > sensor[1]):
        raise DataError(f"--size bins a sensor down, so it cannot exceed the sensor's {sensor[0]}x{sensor[1]}.")
    return {"steps": steps, "sensor": sensor, "size": size or sensor}


def bin_events(
    x: np.ndarray, y: np.ndarray, time: np.ndarray, polarity: np.ndarray, *, steps: int, sensor: Size, size: Size
) -> np.ndarray:
    """Put every event in one of `steps` frames of equal duration, and count those in each cell of `size`.

    Returns the five rows of `EventLists`, end to end.
    """
    share = (time - time.min()).astype(np.float64) / float(np.ptp(time) or 1)
    frame = np.minimum(share * steps + 1e-6, steps - 1).astype(np.int64)  # nudged, so that the unit does not matter
    shape, y, x = (steps, 2, *size), y * size[0] // sensor[0], x * size[1] // sensor[1]
    cells, counts = np.unique(np.ravel_multi_index((frame, polarity, y, x), shape), return_counts=True)
    while (full := counts > MOST_IN_A_COLUMN).any():  # a hot pixel takes several columns
        cells = np.append(cells, cells[full])
        counts = np.append(counts.clip(max=MOST_IN_A_COLUMN), counts[full] - MOST_IN_A_COLUMN)
    return np.concatenate([*np.unravel_index(cells, shape), counts], dtype=np.int16)
