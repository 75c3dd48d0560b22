"""Event-camera recordings, from `[SPLIT/]CLASS/FILE` or from files that a table lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import demo
from .errors import DataError, format_counts
from .files.bad_files import BadFiles
from .files.cache import Arrays, decode_once
from .files.class_files import ClassFiles, find_class_files
from .files.sources import EVENT_SETS, locate
from .folders import number_classes
from .formats.event_files import READERS, is_recording, read_events
from .formats.images import Size
from .parts import Parts, Samples, digest
from .splitter import Splitter
from .splitting import Fold

MAX_COUNT = 2**15 - 1  # The largest count that fits into an int16.
MAX_WINDOW_RATIO = 100


class Window(NamedTuple):
    """The span of time that the frames cover, in the recordings' own unit. Without a start, it is the first event's."""

    start: float | None
    duration: float

    def progress(self, time: np.ndarray) -> np.ndarray:
        """Return each time as a share of the window, which is in [0, 1) for those inside it."""
        if self.start is None:
            return (time - time.min()).astype(np.float64) / self.duration
        return (time.astype(np.float64) - self.start) / self.duration


class EventLists(Samples):
    """Pairs of int16 events (5, n) and a label. The rows are frame, polarity, y, x and count, padded with zeros."""

    def __init__(self, events: Arrays, labels: np.ndarray, names: Sequence[str], shape: tuple[int, ...]) -> None:
        super().__init__(names, digest(events.contents, labels, shape))
        self.events = events
        self.labels = labels
        self.shape = shape
        lengths = np.diff(events.ends, prepend=0)
        self.longest = int(lengths.max()) // 5

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        events, label = self.plain(index)
        return F.pad(events, (0, self.longest - events.shape[1])), label

    def plain(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        return torch.tensor(self.events[row]).view(5, -1), int(self.labels[row])

    def unseeded_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[list(indices)]
        lists = [self.events[row].reshape(5, -1) for row in rows]
        return torch.from_numpy(padded(lists)), torch.from_numpy(self.labels[rows])


class Recordings(Samples):
    """Pairs of event counts (time, polarity, height, width) and a label. They are stored as sparse lists."""

    def __init__(self, events: Arrays, labels: np.ndarray, names: Sequence[str], shape: tuple[int, ...]) -> None:
        super().__init__(names, digest(events.contents, labels, shape))
        self.events = events
        self.labels = labels
        self.shape = shape

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        *coordinates, counts = self.events[row].reshape(5, -1)
        cells = np.ravel_multi_index(coordinates, self.shape)
        frames = np.bincount(cells, weights=counts, minlength=np.prod(self.shape))
        return torch.from_numpy(frames.astype(np.float32)).view(self.shape), int(self.labels[row])


@dataclass(frozen=True)
class EventParts(Parts):
    sensor: Size = (0, 0)  # The height and width before binning.

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | {"sensor": list(self.sensor)}


@dataclass(frozen=True)
class _Source:
    """One split's binned events, with the name and the class name of each recording."""

    events: Arrays
    names: list[str]
    class_names: list[str]


def load_events(
    data: str | Path | None,
    *,
    time_steps: int = 30,
    start: float | None = None,
    duration: float | None = None,
    sensor: Size | None = None,
    size: Size | None = None,
    classes: Sequence[str] | None = None,
    sparse: bool = False,
    val_fraction: float = 0.1,
    fold: Fold | None = None,
    seed: int = 0,
    group: str | None = None,
    table: str | Path | None = None,
    label: str | None = None,
    skip_bad: bool = False,
) -> Parts:
    """Read a folder or a named dataset, or without `data` the demo set. Samples are frames or, if `sparse`, lists.

    `sensor` defaults to the extent of the events, and is binned down to `size`. A recording's frames run from its first
    event to its last. With a `duration`, they cover that much time from `start`, and other events are left out.
    """
    if start is not None and duration is None:
        raise DataError("Frames with a fixed start need a duration too.")
    window = Window(start, duration) if duration else None
    bad_files = BadFiles(skip_bad)
    notes: dict[str, str] = {}
    remarks: list[str] = []
    found = ClassFiles()
    root = None if data is None else locate(data, EVENT_SETS)
    if root is None:
        sensor = sensor or (34, 34)
        sources = _from_demo(binning_kwargs(time_steps, sensor, size, window))
    else:
        found = find_class_files(root, is_recording, READERS, classes, bad_files, table=table, label=label)
        files_by_split = found.by_split
        all_files = [file for files in files_by_split.values() for file in files]
        sensor, notes = survey_recordings(all_files, sensor, bad_files)
        if window:
            notes["times"], remarks = survey_window(all_files, window, bad_files)
        sources = _from_files(files_by_split, binning_kwargs(time_steps, sensor, size, window), bad_files)

    class_names = {split: source.class_names for split, source in sources.items()}
    labels, classes = number_classes(class_names, classes, data)
    height, width = size or sensor
    shape = (time_steps, 2, height, width)
    dataset_class = EventLists if sparse else Recordings
    datasets = {}
    for split, source in sources.items():
        datasets[split] = dataset_class(source.events, labels[split], source.names, shape)
    splitter = Splitter(val_fraction, seed, fold, group, table)
    inputs = {split: source.events for split, source in sources.items()}
    splits = splitter.split(datasets, inputs, root, labels=labels["train"], classes=classes)

    name = "demo set of generated moving digits" if data is None else data
    description = f"{name}: {time_steps} frames of {height}x{width} events"
    if window:
        description += f" that cover a time of {window.duration:g}" + ("" if start is None else f" from {start:g}")
    if (height, width) != sensor:
        description += f" (binned from {sensor[0]}x{sensor[1]})"
    description += f", {len(classes)} classes{splits.description}"
    return EventParts(
        splits.train,
        splits.val,
        splits.test,
        shape,
        classes,
        description,
        notes,
        bad_files.causes,
        sensor=sensor,
        remarks=found.remarks + remarks + splits.remarks,
        corrections=found.corrections + splits.corrections,
    )


def _from_demo(binning: dict[str, Any]) -> dict[str, _Source]:
    sources = {}
    for split, (recordings, labels) in demo.moving_digits(binning["sensor"]).items():
        sources[split] = _Source(
            events=Arrays.of([bin_events(*recording, **binning) for recording in recordings]),
            names=[f"demo {split}[{row}]" for row in range(len(labels))],
            class_names=[str(label) for label in labels],
        )
    return sources


def _from_files(
    files_by_split: dict[str, dict[Path, str]], binning: dict[str, Any], bad_files: BadFiles
) -> dict[str, _Source]:
    usable = {}
    for split, class_of_file in files_by_split.items():
        usable[split] = [file for file in class_of_file if str(file) not in bad_files.causes]
    split_sizes = [len(files) for files in usable.values()]
    bad_files.settle(*split_sizes)

    sources = {}
    for split, files in usable.items():
        sources[split] = _Source(
            events=decode_once(files, decode_recording, **binning),
            names=[str(file) for file in files],
            class_names=[files_by_split[split][file] for file in files],
        )
    return sources


def survey_recordings(files: Sequence[Path], sensor: Size | None, bad_files: BadFiles) -> tuple[Size, dict[str, str]]:
    """Return the sensor's size and notes on the files. Recordings that exceed a given `sensor` go to `bad_files`."""
    measures = bad_files.survey(files, _measure)
    rows = list(measures.values()) or [[1, 1, 0]]  # If no file is readable, `bad_files` reports that later.
    heights, widths, counts = zip(*rows, strict=True)
    sensor = sensor or (max(heights), max(widths))
    for file, (height, width, _) in measures.items():
        if height > sensor[0] or width > sensor[1]:
            bad_files.add(file, f"its events span {height}x{width} pixels, but the sensor has {sensor[0]}x{sensor[1]}")
    notes = {
        "sizes": format_counts(f"{height}x{width}" for height, width, _ in rows),
        "events": f"{min(counts):,} to {max(counts):,} in a recording",
    }
    return sensor, notes


def survey_window(files: Sequence[Path], window: Window, bad_files: BadFiles) -> tuple[str, list[str]]:
    """Return a note on the recordings' times, and remarks if the `window` misses much. It may be in the wrong unit."""
    measures, readable = bad_files.decode(files, _measure_times, window=window)
    if not readable:
        return "none", []
    first, last, inside, total = measures.stacked().T
    times = f"from {first.min():g} to {last.max():g}"
    if not inside.any():
        raise DataError(f"No event lies within --start and --duration. The recordings' times run {times}.")
    note = f"{times}, with {inside.sum() / total.sum():.1%} of the events inside the frames"
    remarks = []
    if not inside.all() or 2 * inside.sum() < total.sum():
        num_empty = int((inside == 0).sum())
        remarks.append(f"The recordings' times run {note}. {num_empty} recording(s) have no event there.")
    longest_span = (last - (first if window.start is None else window.start)).max()
    if window.duration > MAX_WINDOW_RATIO * longest_span:
        remarks.append(f"--duration is far longer than the recordings, whose times run {times}. Is it in their unit?")
    return note, remarks


def _measure_times(file: Path, window: Window) -> np.ndarray:
    """Return the first and the last time, the number of events inside the window, and the number of all events."""
    _, _, time, _ = read_events(file, keep_onset=True)
    progress = window.progress(time)
    return np.array([time.min(), time.max(), ((progress >= 0) & (progress < 1)).sum(), len(time)], np.float64)


def padded(lists: Sequence[np.ndarray]) -> np.ndarray:
    """Return lists of events (5, n) as one batch, padded with zeros to the length of the longest."""
    longest = max(events.shape[1] for events in lists)
    batch = np.zeros((len(lists), 5, longest), np.int16)
    for index, events in enumerate(lists):
        batch[index, :, : events.shape[1]] = events
    return batch


def decode_recording(file: Path, **binning: Any) -> np.ndarray:
    return bin_events(*read_events(file, keep_onset=True), **binning)


def _measure(file: Path) -> np.ndarray:
    """Return the height and width that a recording's events span, and their number."""
    x, y, _, _ = read_events(file)
    return np.array([y.max() + 1, x.max() + 1, len(x)])


def binning_kwargs(steps: int, sensor: Size, size: Size | None, window: Window | None) -> dict[str, Any]:
    """Return the keyword arguments for `bin_events`."""
    if size and (size[0] > sensor[0] or size[1] > sensor[1]):
        raise DataError(f"--size bins a sensor down, so it cannot exceed the sensor's {sensor[0]}x{sensor[1]}.")
    return {"steps": steps, "sensor": sensor, "size": size or sensor, "window": window}


def bin_events(
    x: np.ndarray,
    y: np.ndarray,
    time: np.ndarray,
    polarity: np.ndarray,
    *,
    steps: int,
    sensor: Size,
    size: Size,
    window: Window | None = None,
) -> np.ndarray:
    """Put every event in one of `steps` frames of equal duration, and count the events in each cell of `size`.

    Returns the five rows of `EventLists`, concatenated. Events outside a `window` are left out.
    """
    progress = (window or Window(start=None, duration=float(np.ptp(time) or 1))).progress(time)
    if window:
        is_inside = (progress >= 0) & (progress < 1)
        if not is_inside.any():
            return np.zeros(5, np.int16)  # This is one event with the count 0.
        x, y, polarity, progress = (values[is_inside] for values in (x, y, polarity, progress))
    # With the 1e-6, an event on the boundary of two frames falls into the same one in any unit of time.
    frame = np.minimum(progress * steps + 1e-6, steps - 1).astype(np.int64)
    y = y * size[0] // sensor[0]
    x = x * size[1] // sensor[1]

    shape = (steps, 2, *size)
    cell_of_event = np.ravel_multi_index((frame, polarity, y, x), shape)
    cells, counts = np.unique(cell_of_event, return_counts=True)
    # A hot pixel can have more events than an int16 holds. Its cell is then listed several times.
    while counts.max() > MAX_COUNT:
        overflows = counts > MAX_COUNT
        cells = np.append(cells, cells[overflows])
        counts = np.append(counts.clip(max=MAX_COUNT), counts[overflows] - MAX_COUNT)
    return np.concatenate([*np.unravel_index(cells, shape), counts], dtype=np.int16)
