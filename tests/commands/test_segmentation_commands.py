"""From training to `inspect`, `eval` and `predict`, on data with ignored pixels, several raters or other folders."""

import json

import numpy as np
import pytest
from files import mask_folders, noise, save, small_rated_set, square
from jobs import start_training, summary, train, weights
from PIL import Image
from using_runs import anyrank_, scores_in

from anyrank.config.validation import check_options
from anyrank.zoo.options import UVAEOptions
from anyrank.zoo.uvae import load_data

TINY = ["--model", "uvae", "--size", 16, "--width", 2, "--epochs", 1]
LEARNING = ["--width", 8, "--depth", 1, "--epochs", 30, "--batch-size", 2, "--occlusion", 0]


def test_inspect_shows_each_share_and_what_it_passed_over(tmp_path):
    data = small_rated_set(tmp_path / "data")
    save(data / "train/notes/a.png", square(0))
    save(data / "train/masks-2/0.png", 0 * square(0))
    output = anyrank_("inspect", *TINY, "--data", data, "--out", tmp_path)
    assert "0: 68.8%, 1: 15.0%, 2: 10.0%, ignored: 6.2%\n" in output
    assert "; 1 mask(s) are empty" in output
    assert "Passed over the images in train/notes/ (1)" in output


@pytest.mark.slow
def test_a_probabilistic_run_predicts_samples_and_their_disagreement(tmp_path):
    data = small_rated_set(tmp_path / "data")
    train(run := tmp_path / "run", *TINY, *LEARNING, "--probabilistic", "--data", data)
    assert "where they disagree" in (run / "report.html").read_text()
    assert scores_in(anyrank_("eval", run))["ged"] == pytest.approx(summary(run)["test"]["ged"], abs=1e-6)

    anyrank_("predict", run, data / "test", "--samples", 6, "--out", out := tmp_path / "masks")
    assert len(list(out.rglob("*.png"))) == 5 * (1 + 6 + 1)
    samples = np.stack([Image.open(file) for file in out.glob("images/0_sample*_mask.png")])
    differ = (samples != samples[0]).any(0)
    assert differ.any()
    assert np.array_equal(np.asarray(Image.open(out / "images/0_disagreement.png")) > 0, differ)


@pytest.mark.slow
def test_an_nnunet_run_predicts_from_a_file_for_each_channel_with_the_datasets_own_values(tmp_path):
    for number in range(4):
        save(tmp_path / f"data/labelsTr/case{number}.png", 7 * square(number))
        for name in ("Tr/case{}_0000", "Tr/case{}_0001", "Ts/new{}_0000", "Ts/new{}_0001"):
            save(tmp_path / f"data/images{name.format(number)}.png", noise(number, 16, 16) // 4 + 150 * square(number))
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": {"background": 0, "lesion": 7}}))
    job = train(tmp_path / "run", *TINY, *LEARNING, "--data", tmp_path / "data")
    assert "have no masks, so are not scored" in job.output
    anyrank_("predict", tmp_path / "run", tmp_path / "data/imagesTs", "--out", tmp_path / "masks")
    assert sorted(file.name for file in (tmp_path / "masks").iterdir()) == [f"new{n}_mask.png" for n in range(4)]
    assert np.unique(Image.open(tmp_path / "masks/new0_mask.png")).tolist() == [0, 7]


@pytest.mark.slow
def test_without_data_the_flags_are_paths(tmp_path):
    mask_folders(tmp_path / "first", count=5)
    mask_folders(tmp_path / "second", count=3)
    flags = ["--images", "images", "--masks", "masks"]
    train(run := tmp_path / "run", *TINY, *flags, "--batch-size", 2, "--max-steps", 1, cwd=tmp_path / "first")
    assert "4 train, 1 val" in train(run, "--resume").output
    other = ["--images", tmp_path / "second/images", "--masks", tmp_path / "second/masks"]
    assert scores_in(anyrank_("eval", run, *other))["samples"] == 3


@pytest.mark.slow
def test_one_small_training_image_is_learned(tmp_path):
    for number in range(2):
        save(tmp_path / f"data/images/{'ab'[number]}.png", noise(number, 16, 16) // 8 + 200 * square(2))
        save(tmp_path / f"data/masks/{'ab'[number]}.png", square(2))
    flags = ["--size", 32, "--width", 4, "--epochs", 40, "--val-every", 40, "--occlusion", 0, "--warmup", 0]
    job = train(run := tmp_path / "run", "--model", "uvae", "--data", tmp_path / "data", *flags, "--no-equalize")
    assert "1 train, 1 val" in job.output
    assert summary(run)["val"]["dice"] > 0.8
    assert weights(run)["uEnc5.bn.num_batches_tracked"] == 0


@pytest.mark.slow
def test_a_resume_takes_another_ignore_index_only_if_the_masks_stay_the_same(tmp_path):
    data = small_rated_set(tmp_path / "data")
    train(run := tmp_path / "run", *TINY, "--data", data, "--epochs", 2, "--max-steps", 1)
    assert (
        "contents of the training data changed"
        in start_training(run, "--resume", "--ignore-index", 2, 255).wait(2).output
    )
    train(run, "--resume", "--ignore-index", 255)
    assert summary(run)["status"] == "done"


def deep_set(root):
    """Only its level tells whether an image's square is an object."""
    for number in range(12):
        level = 30000 if number % 2 else 9000
        save(root / f"images/{number}.png", noise(number, 16, 16) + np.uint16(level) * square(4))
        save(root / f"masks/{number}.png", square(4) * (number % 2))
    return root


@pytest.mark.parametrize(("given", "ratio"), [({}, 0.3), ({"equalize": True}, 1), ({"value_range": "each"}, 1)])
def test_deep_images_keep_their_levels_by_default(given, ratio, tmp_path):
    given = {"model": "uvae", "data": str(deep_set(tmp_path)), "size": 16, "val_fraction": 0} | given
    dataset = load_data(check_options(UVAEOptions, given), {}).train
    assert (dataset[0][0].max() / dataset[1][0].max()).item() == pytest.approx(ratio, abs=0.02)


@pytest.mark.slow
def test_eval_and_predict_scale_deep_images_as_the_training_did(tmp_path):
    data = deep_set(tmp_path / "data")
    train(
        run := tmp_path / "run",
        *TINY,
        "--probabilistic",
        "--unet-only",
        "--equalize",
        "--no-equalize-deep",
        *LEARNING,
        "--data",
        data,
    )
    for folder in ("images", "masks"):
        save(tmp_path / f"dim/{folder}/0.png", Image.open(data / f"{folder}/0.png"))
    assert scores_in(anyrank_("eval", run, "--data", tmp_path / "dim"))["empty_correct"] == 1
    anyrank_("predict", run, data / "images/0.png", data / "images/1.png", "--overlays", "--out", tmp_path / "out")
    assert not np.any(Image.open(tmp_path / "out/0_mask.png"))
    assert np.mean((np.asarray(Image.open(tmp_path / "out/1_mask.png")) > 0) == square(4)) > 0.95
