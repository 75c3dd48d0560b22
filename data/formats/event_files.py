"""Event-camera files as columns of x, y, time and polarity."""

import re
import shutil
import struct
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from . import arrays
from .limits import require_within

Events = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

OVERFLOW_ROW, OVERFLOW_MICROSECONDS = 240, 1 << 13  # in N-MNIST, an "event" in this row only moves the clock on
FIELDS = {"x": ("x",), "y": ("y",), "t": ("t", "ts", "time", "timestamp"), "p": ("p", "pol", "polarity", "on")}


def is_recording(file: Path) -> bool:
    return file.suffix.lower() in READERS


def read_events(file: Path) -> Events:
    """With a polarity of 0 or 1, and time counted from the first event."""
    x, y, time, polarity = READERS[file.suffix.lower()](file)
    if not len(x):
        raise ValueError("it holds no events")
    require_within(len(x), "events")
    if not _is_polarity(polarity):
        raise ValueError("its polarities are neither 0 and 1 nor -1 and 1")
    if not np.isfinite(time).all() or any((axis < 0).any() or (axis != np.round(axis)).any() for axis in (x, y)):
        raise ValueError("its times must be finite, and its x and y whole and not negative")
    require_within(int(max(x.max(), y.max())) + 1, "pixels along a sensor's side")
    return x.astype(np.int64), y.astype(np.int64), time - time.min(), (polarity > 0).astype(np.int64)


def read_nmnist(file: Path) -> Events:
    """Five bytes an event: x, y, a polarity bit and 23 bits of microseconds."""
    _require_whole(file.stat().st_size, 5)
    x, y, high, middle, low = np.fromfile(file, np.uint8).reshape(-1, 5).T.astype(np.int64)
    real = y != OVERFLOW_ROW
    time = ((high & 127) << 16 | middle << 8 | low) + np.cumsum(~real) * OVERFLOW_MICROSECONDS
    return x[real], y[real], time[real], high[real] >> 7


def _read_arrays(file: Path) -> Events:
    held = arrays.read_arrays(file)
    if len(held) == 1:
        (table,) = held.values()
        held = {name: table[name] for name in table.dtype.names} if table.dtype.names else _name_columns(table)
    return _by_name(held)


def _name_columns(table: np.ndarray) -> dict[str, np.ndarray]:
    """Time never falls, polarity has two values, and x comes before y."""
    if table.ndim != 2 or 4 not in table.shape:
        raise ValueError(f"its shape is {table.shape}, not a row of x, y, t and p for each event")
    require_within(table.size // 4, "events")
    columns = list(table.T if table.shape[1] == 4 else table)
    readings = [
        (t, p)
        for t in range(4)
        for p in range(4)
        if t != p and (columns[t][1:] >= columns[t][:-1]).all() and _is_polarity(columns[p])
    ]
    if len(readings) != 1:
        raise ValueError("cannot tell its columns apart. Save them by name: np.savez(file, x=x, y=y, t=t, p=p)")
    ((t, p),) = readings
    x, y = (column for index, column in enumerate(columns) if index not in (t, p))
    return {"x": x, "y": y, "t": columns[t], "p": columns[p]}


def _by_name(held: Mapping[str, np.ndarray]) -> Events:
    named = {name.lower(): np.ravel(column) for name, column in held.items()}
    found = [
        next((named[name] for name in (*names, f"{names[0]}s") if name in named), None) for names in FIELDS.values()
    ]
    x, y, time, polarity = found
    if x is None or y is None or time is None or polarity is None or not len(x) == len(y) == len(time) == len(polarity):
        raise ValueError(f"expected x, y, t and p of one length, but it has {', '.join(held)}")
    return x, y, time, polarity


def _read_prophesee(file: Path) -> Events:
    with file.open("rb") as stream:
        header = re.match(rb"(?:% .*\n)*", stream.read(2**16))[0]  # type: ignore[index]
    encoding = "dat"
    if file.suffix.lower() == ".raw":
        if not (named := re.search(rb"evt ?([23])(?:\.0)?(?![.\d])", header, re.IGNORECASE)):
            raise ValueError("its header names neither EVT 2.0 nor EVT 3.0")
        encoding = f"evt{named[1].decode()}"
    size = file.stat().st_size - len(header) - 2 * (encoding == "dat")
    if size <= 0:
        raise ValueError("it holds no events")
    _require_whole(size, {"dat": 8, "evt2": 4, "evt3": 2}[encoding])
    with tempfile.TemporaryDirectory() as folder:
        if not file.resolve().name.endswith(suffix := file.suffix.lower()):  # expelliarmus insists
            file = Path(shutil.copyfile(file, Path(folder, f"copy{suffix}")))
        events = _library("expelliarmus").Wizard(encoding).read(file)
    if events is None:
        raise ValueError("it holds no events")
    return events["x"], events["y"], events["t"], events["p"]


def _read_aedat(file: Path) -> Events:
    with file.open("rb") as stream:
        version = re.match(rb"#!AER-DAT([234])", stream.read(10))
    if not version:
        raise ValueError("it does not begin as AEDAT 2, 3 or 4 does")
    if version[1] == b"4":
        return _read_aedat4(file)
    require_within(file.stat().st_size // 8, "events")
    io = _library("tonic").io
    number, start, _ = io.read_aedat_header_from_file(str(file))
    if version[1] == b"3":
        address, time = _polarity_packets(file.read_bytes()[start:])
        return address >> 17 & 0x7FFF, address >> 2 & 0x7FFF, time, address >> 1 & 1
    _require_whole(file.stat().st_size - start, 8)
    words = io.get_aer_events_from_file(str(file), number, start)
    if (words["address"] < 2**16).all():  # a DVS128, whose top bit marks a trigger
        address, time = (words[name][words["address"] < 2**15] for name in ("address", "timeStamp"))
        return address >> 1 & 127, address >> 8 & 127, time, address & 1
    address, time = (words[name][words["address"] & 0x80000400 == 0] for name in ("address", "timeStamp"))
    return address >> 12 & 0x3FF, address >> 22 & 0x1FF, time, address >> 11 & 1  # a DAVIS, less frames and triggers


def _polarity_packets(raw: bytes) -> np.ndarray:
    """AEDAT 3's valid addresses and times. tonic would take packets of frames and of motion for events too."""
    packets, start = [np.zeros((0, 2), np.int64)], 0
    while start < len(raw):
        kind, _, size, _, overflow, capacity, *_ = struct.unpack("<2h6I", raw[start : start + 28].ljust(28, b"\0"))
        if (end := start + 28 + size * capacity) > len(raw):
            raise ValueError("its last packet is cut short")
        if kind == 1:
            words = np.frombuffer(raw, "<u4", 2 * capacity, start + 28).reshape(-1, 2) + np.array([0, overflow << 31])
            packets.append(words[words[:, 0] & 1 == 1])
        start = end
    return np.concatenate(packets).T


def _read_aedat4(file: Path) -> Events:
    decoder, packets, count = _library("aedat").Decoder(str(file)), [], 0
    first = min(
        (number for number, stream in decoder.id_to_stream().items() if stream["type"] == "events"), default=None
    )
    for packet in decoder:
        if packet["stream_id"] == first:
            packets.append(packet["events"])
            require_within(count := count + len(packets[-1]), "events")
    if not packets:
        raise ValueError("it holds no events")
    events = np.concatenate(packets)
    return events["x"], events["y"], events["t"], events["on"]


def _is_polarity(column: np.ndarray) -> bool:
    return bool(((column == 1) | (column == (-1 if (column < 0).any() else 0))).all())


def _require_whole(size: int, width: int) -> None:
    if size % width:
        raise ValueError(f"its {size} bytes are not a whole number of {width}-byte events")
    require_within(size // width, "events")


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(
            f"reading it needs {name}. Install anyrank's `events` extra: pip install '.[events]'"
        ) from None


READERS = {".bin": read_nmnist, ".dat": _read_prophesee, ".raw": _read_prophesee}
READERS |= dict.fromkeys((".aedat", ".aedat4"), _read_aedat) | dict.fromkeys(arrays.SUFFIXES, _read_arrays)
