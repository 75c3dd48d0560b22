"""Images deeper than 8 bits share one range, which the run stores."""

import numpy as np
import pytest
import torch
from files import dicom, noise, save
from using_runs import anyrank_, scores_in, table

import anyrank
from anyrank.arguments import parse_training
from anyrank.data import load_images
from anyrank.data.formats.value_range import find_extremes, robust_range

LEVELS = {"dim": 1000, "glaring": 30000}


def deep(level, seed):
    return level + 4 * noise(seed, 12, 12).astype(np.uint16)


def write_levels(root):
    for name, level in LEVELS.items():
        for number in range(10):
            save(root / f"{name}/{number}.png", deep(level, number))
    hot = deep(1000, 0)
    hot[3, 3] = 65535
    save(root / "dim/0.png", hot)
    return root


def test_brightness_and_detail_survive_a_hot_pixel(tmp_path):
    parts = load_images(write_levels(tmp_path), val_fraction=0)
    assert parts.facts["value_ranges"] == [[1000, 31020]]
    assert parts.corrections
    for index, pixels in ((1, deep(1000, 1)), (12, deep(30000, 2))):
        torch.testing.assert_close(parts.train[index][0][0], torch.tensor((pixels - 1000) / 30020).float())
    assert parts.train[0][0].max() == 1


def test_a_stack_has_one_range_too(tmp_path):
    images = np.stack([deep(level, number) for level in LEVELS.values() for number in range(4)])
    np.savez(tmp_path / "set.npz", x_train=images, y_train=[0] * 4 + [1] * 4, x_test=images[:2] + 9, y_test=[0, 0])
    parts = load_images(tmp_path / "set.npz", val_fraction=0)
    assert parts.train[0][0].max() < 0.04 < 0.96 < parts.train[4][0].min()
    assert parts.test[0][0].max() < 0.04


def test_small_bright_objects_are_no_outliers():
    image = noise(0, 200, 200).astype(np.uint16)
    image[50:53, 50:53] = 20000
    image[100, 100] = 65535
    assert robust_range([find_extremes(image)]) == (0, 20000)


def test_one_saturated_image_in_many_does_not_set_the_range():
    images = [deep(1000, number) for number in range(200)] + [np.full((12, 12), 65535, np.uint16)]
    assert robust_range([find_extremes(image) for image in images]) == (1000, 2020)


def test_dicom_files_of_different_kinds_agree(tmp_path):
    ramp = np.arange(64, dtype=np.uint16).reshape(8, 8) * 50
    dicom(tmp_path / "a/plain.dcm", ramp, BitsStored=12, HighBit=11)
    dicom(tmp_path / "a/inverted.dcm", 4095 - ramp, "MONOCHROME1", BitsStored=12, HighBit=11)
    dicom(tmp_path / "b/12.dcm", ramp, BitsStored=12, HighBit=11, WindowCenter=3150.5, WindowWidth=6301)
    dicom(tmp_path / "b/16.dcm", ramp * 8, WindowCenter=25200.5, WindowWidth=50401)
    train = load_images(tmp_path, val_fraction=0).train
    expected = torch.arange(64).view(1, 8, 8) / 63
    for index, factor in enumerate([1, 1, 0.5, 0.5]):
        torch.testing.assert_close(train[index][0], factor * expected, atol=0.6 / 255, rtol=0)


def test_images_in_different_units_get_a_remark_and_can_be_stretched(tmp_path):
    for number in range(4):
        save(tmp_path / f"{number % 2}/{number}.npy", noise(number, 8, 8) * 1000.0 ** (number // 2))
    assert "--value-range each" in load_images(tmp_path, val_fraction=0).remarks[0]
    each = load_images(tmp_path, val_fraction=0, value_ranges=())
    assert all(each.train[index][0].max() == 1 for index in range(4))
    assert "value_ranges" not in each.facts


def test_a_given_range_may_start_below_zero():
    assert parse_training(["--model", "hebbian", "--value-range", "-1000:400"]).given_ranges() == ((-1000, 400),)


@pytest.mark.slow
def test_eval_and_predict_use_the_range_of_training(tmp_path):
    data = write_levels(tmp_path / "data")
    options = {"coding": "direct", "widths": [], "shift": 0, "epochs": 20, "lr": 0.02, "batch_size": 6}
    anyrank.train(model="snn", data=data, out=tmp_path / "run", wandb="disabled", **options)
    for name in LEVELS:  # Alone, either folder would have a range that makes it look like the other.
        anyrank_("predict", tmp_path / "run", data / name, "--out", tmp_path / name)
        assert {row["class"] for row in table(tmp_path / name / "predictions.csv")} == {name}
    assert scores_in(anyrank_("eval", tmp_path / "run", "--data", data / "dim"))["accuracy"] == 1
