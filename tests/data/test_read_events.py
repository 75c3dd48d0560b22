import numpy as np
import pytest
import torch
from files import event_folders
from hypothesis import given
from hypothesis import strategies as st

from anyrank.data import DataError, load_events
from anyrank.data.formats.event_files import read_nmnist
from anyrank.models import SpikingCNN

event = st.tuples(st.integers(0, 11), st.integers(0, 6), st.integers(0, 2**23 - 1), st.integers(0, 1))


@given(events=st.lists(event, min_size=1, max_size=40), steps=st.integers(1, 50))
def test_every_event_is_counted_in_exactly_one_frame(tmp_path_factory, events, steps):
    root = event_folders(tmp_path_factory.mktemp("events"), {"a/1.bin": events, "b/1.bin": [(11, 6, 0, 0)]})
    frames, label = load_events(root, time_steps=steps, val_fraction=0).train[0]
    expected = np.zeros((2, 7, 12))
    for x, y, _, polarity in events:
        expected[polarity, y, x] += 1
    assert (len(frames), label) == (steps, 0)
    assert np.array_equal(frames.sum(0), expected)


def test_frames_have_equal_durations(tmp_path):
    events = [(0, 0, time, 1) for time in (100, 101, 109, 110, 139)]
    parts = load_events(event_folders(tmp_path, {"a/1.bin": events, "b/1.bin": events}), time_steps=4, val_fraction=0)
    assert parts.train[1][0][:, 1, 0, 0].tolist() == [3, 1, 0, 1]


def test_reads_as_tonic_does(tmp_path):
    tonic = pytest.importorskip("tonic")
    file = event_folders(tmp_path, {"1.bin": [(3, 4, 70000, 1), (0, 240, 0, 0), (33, 0, 5_000_000, 0)]}) / "1.bin"
    expected = tonic.io.read_mnist_file(str(file), tonic.datasets.NMNIST.dtype)
    assert [column.tolist() for column in read_nmnist(file)] == [expected[name].tolist() for name in "xytp"]


def test_a_sensor_may_be_larger_than_the_events_but_not_smaller(tmp_path):
    event_folders(
        tmp_path, {"Train/a/1.bin": [(9, 3, 0, 0)], "Train/b/1.bin": [(0, 0, 0, 0)], "Test/b/1.bin": [(0,) * 4]}
    )
    parts = load_events(tmp_path, sensor=(20, 30), val_fraction=0)
    assert (parts.train[0][0].shape, parts.test[0][1]) == ((30, 2, 20, 30), 1)
    with pytest.raises(DataError, match="span 4x10"):
        load_events(tmp_path, sensor=(8, 8))


def test_empty_and_cut_recordings_are_named(tmp_path):
    event_folders(tmp_path, {"a/1.bin": [], "b/2.bin": []})
    (tmp_path / "b/2.bin").write_bytes(bytes(7))
    with pytest.raises(DataError, match=r"(?s)1\.bin: it is empty.*2\.bin: its 7 bytes"):
        load_events(tmp_path)


def test_lists_hold_the_same_events_as_frames_even_from_a_hot_pixel(tmp_path):
    recordings = {"a/1.bin": [(2, 1, 0, 1)] * 70_000 + [(0, 0, 9, 0)], "b/1.bin": [(3, 0, 5, 1)]}
    frames, lists = (
        load_events(event_folders(tmp_path, recordings), time_steps=2, sparse=sparse, val_fraction=0).train
        for sparse in (False, True)
    )
    batch, _ = lists.unseeded_batch([0, 1])
    assert frames[0][0][0, 1, 1, 2] == 70_000
    assert torch.equal(batch, torch.stack([lists[0][0], lists[1][0]]))
    assert torch.equal(SpikingCNN((2, 4)).frames(batch, 2), torch.stack([frames[0][0], frames[1][0]]))
