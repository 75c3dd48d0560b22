"""The same events in every format give the same frames."""

import struct

import numpy as np
import pytest
import torch
from files import nmnist_bytes

from anyrank.data import DataError, load_events
from anyrank.data.formats import limits
from anyrank.data.formats.event_files import read_events

RANDOM = np.random.RandomState(0)
X, Y, P = RANDOM.randint(0, [[30], [20], [2]], (3, 200))
T = np.cumsum(RANDOM.randint(0, 20, 200))


def prophesee(path, encoding):
    events = np.zeros(200, np.dtype([("t", "<i8"), ("x", "<i2"), ("y", "<i2"), ("p", "u1")], align=True))
    events["t"], events["x"], events["y"], events["p"] = T, X, Y, P
    pytest.importorskip("expelliarmus").Wizard(encoding).save(lower := path.with_suffix(path.suffix.lower()), events)
    lower.rename(path)


def aedat2(path, addresses):
    pytest.importorskip("tonic")
    words = np.stack([np.append(addresses, 1 << 31 if addresses.max() >> 16 else 1 << 15), np.append(T, 10**6)], 1)
    path.write_bytes(b"#!AER-DAT2.0\r\n# a comment\r\n" + words.astype(">u4").tobytes())


def aedat3(path):
    pytest.importorskip("tonic")
    events = np.stack([X << 17 | Y << 2 | P << 1 | 1, T], 1).astype("<u4").tobytes()
    motion = struct.pack("<2h6I", 3, 1, 36, 4, 0, 1, 1, 1) + b"\xff" * 36
    path.write_bytes(
        b"#!AER-DAT3.1\r\n#!END-HEADER\r\n" + motion + struct.pack("<2h6I", 1, 1, 8, 4, 0, 200, 200, 200) + events
    )


FORMS = {
    "cd.dat": lambda path: prophesee(path, "dat"),
    "evt2.RAW": lambda path: prophesee(path, "evt2"),
    "evt3.raw": lambda path: prophesee(path, "evt3"),
    "dvs128.aedat": lambda path: aedat2(path, Y << 8 | X << 1 | P),
    "davis.aedat": lambda path: aedat2(path, Y << 22 | X << 12 | P << 11),
    "gesture.aedat": aedat3,
    "fields.npy": lambda path: np.save(path, np.rec.fromarrays([P == 1, T + 10**15, Y, X], names="p,ts,y,x")),
    "keys.npz": lambda path: np.savez(path, t=T[::-1], x=X[::-1], y=Y[::-1], p=2 * P[::-1] - 1),
    "xytp.npy": lambda path: np.save(path, np.stack([X, Y, T, P], 1)),
    "seconds-txyp.npy": lambda path: np.save(path, np.stack([T / 1e6, X, Y, 2 * P - 1], 1)),
    "rows-pxyt.npy": lambda path: np.save(path, np.stack([P, X, Y, T])),
}


@pytest.fixture
def root(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    (tmp_path / "a/clean.bin").write_bytes(nmnist_bytes(zip(*(each.tolist() for each in (X, Y, T, P)), strict=True)))
    return tmp_path


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_frames(name, root):
    FORMS[name](root / "b" / name)
    part = load_events(root, time_steps=7, val_fraction=0).train
    assert part[0][0].sum() == 200
    assert torch.equal(part[0][0], part[1][0])


@pytest.mark.parametrize("name", FORMS)
def test_a_cut_file_is_named(name, root):
    FORMS[name](file := root / "b" / name)
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(DataError, match=f"1 file.*\n.*{name}: "):
        load_events(root)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.stack([X, Y, T[::-1], P], 1), "cannot tell its columns apart"),
        (np.stack([X - 5, Y, T, P], 1), "not negative"),
        (np.stack([X * 10**6, Y, T, P], 1), "sensor's side, and the limit is 8,192"),
    ],
)
def test_doubtful_arrays_are_not_guessed_at(table, message, root):
    np.save(root / "b/odd.npy", table)
    with pytest.raises(DataError, match=f"odd.npy: .*{message}"):
        load_events(root)


def test_too_many_events_are_refused(root, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "events", 199)
    with pytest.raises(ValueError, match="200 events, and the limit is 199"):
        read_events(root / "a/clean.bin")


def test_binning_adds_up_neighbours_and_the_cache_follows_the_settings(root):
    FORMS["xytp.npy"](root / "b/other.npy")
    full, binned = (load_events(root, time_steps=3, size=size, val_fraction=0) for size in (None, (10, 10)))
    assert torch.equal(binned.train[0][0], full.train[0][0].view(3, 2, 10, 2, 10, 3).sum((3, 5)))
    assert (binned.facts["sensor"], binned.shape) == ([20, 30], (3, 2, 10, 10))
    with pytest.raises(DataError, match="cannot exceed the sensor's 20x30"):
        load_events(root, size=(21, 21))


@pytest.mark.parametrize(
    ("name", "count", "width"),
    [("sample.aedat4", 111_954, 320), ("sample_ncars.dat", 2009, 78), ("evt3_sample.raw", 219_596, 1280)],
)
def test_real_recordings(name, count, width, shared):
    x, _, time, polarity = read_events(shared(f"data/event-formats/{name}"))
    assert (len(x), x.max() + 1, time.min(), set(polarity)) == (count, width, 0, {0, 1})
