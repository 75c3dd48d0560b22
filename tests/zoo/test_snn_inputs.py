"""What a spiking net is given: frames of a fixed span of time, and still images."""

import numpy as np
import pytest
import torch
from files import image_folders

from anyrank.config.validation import check_options
from anyrank.data import EVENT_NOISE, DataError, load_events
from anyrank.data.augment import perturb_images
from anyrank.zoo import snn
from anyrank.zoo.options import SNNOptions


@pytest.fixture
def onsets(tmp_path):
    for name, start in (("early", 100_000), ("late", 700_000)):
        (tmp_path / name).mkdir()
        np.savez(
            tmp_path / name / "a.npz", x=[0, 1, 2], y=[2, 1, 0], p=[0, 1, 0], t=start + np.array([0, 50_000, 100_000])
        )
    return tmp_path


def events_by_frame(root, **window):
    parts = load_events(root, time_steps=10, val_fraction=0, **window)
    return [parts.train[index][0].sum((1, 2, 3)).nonzero().flatten().tolist() for index in (0, 1)], parts.remarks


def test_a_fixed_start_and_duration_keep_the_onset(onsets):
    assert events_by_frame(onsets) == ([[0, 5, 9], [0, 5, 9]], [])
    assert events_by_frame(onsets, start=0, duration=1e6) == ([[1, 2], [7, 8]], [])
    assert events_by_frame(onsets, duration=2e5) == ([[0, 2, 5], [0, 2, 5]], [])


def test_a_window_that_misses_recordings_says_so(onsets):
    frames, remarks = events_by_frame(onsets, start=0, duration=2e5)
    assert frames == [[5, 7], []]
    assert "33.3% of the events inside the frames. 1 recording(s) have no event" in remarks[0]
    with pytest.raises(DataError, match=r"No event lies within.*from 100000 to 800000"):
        load_events(onsets, start=0, duration=1.0)


def test_rate_coding_fires_as_often_as_a_pixel_is_bright_and_follows_the_samples_key():
    images = torch.tensor([0, 0.25, 1]).expand(2, 1, 1, 3)
    options = SNNOptions(model="snn", coding="rate", time_steps=2000)
    frames = snn.encode(images, torch.tensor([4, 5]), options)
    assert frames.mean(1).flatten().tolist() == pytest.approx([0, 0.25, 1] * 2, abs=0.03)
    assert not frames[0].equal(frames[1])
    assert frames[1:].equal(snn.encode(images[1:], torch.tensor([5]), options))


def test_images_are_shifted_whole_and_keep_their_gray_levels():
    images = torch.rand(1, 3, 6, 7)
    noise = torch.full((1, EVENT_NOISE), 0.5)
    assert perturb_images(images, noise, shift=1).equal(images)
    noise[0, 0] = 0.9
    shifted = perturb_images(images, noise, shift=1)
    assert shifted[:, :, :-1].equal(images[:, :, 1:])
    assert not shifted[:, :, -1].any()


def test_images_without_a_coding_name_the_flag(tmp_path):
    with pytest.raises(DataError, match="--coding rate"):
        snn.load_data(SNNOptions(model="snn", data=str(image_folders(tmp_path))), {})
    assert check_options(SNNOptions, {"model": "snn", "data": "mnist"}).coding == "rate"
