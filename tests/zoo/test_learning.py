"""Each model learns with its defaults: on its demo set, and on real data where that is at hand."""

import json
import sys
from pathlib import Path

import pytest
from jobs import ACCELERATE, command, start_training, summary
from PIL import Image, ImageOps
from same_bits import assert_same_bits

pytestmark = pytest.mark.long

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def trained(out, *flags):
    job = command(*ACCELERATE, "train.py", *flags, "--out", out).wait(seconds=580)
    assert ("demo set" in job.output) == ("--data" not in flags)
    return summary(out)


@pytest.mark.parametrize(("model", "score"), [("uvae", "dice"), ("snn", "accuracy"), ("hebbian", "accuracy")])
def test_demo(model, score, tmp_path):
    assert trained(tmp_path, "--model", model)["test"][score] >= 0.85


def test_the_net_for_nir_on_the_demo(tmp_path):
    assert trained(tmp_path, "--model", "snn", "--nir")["test"]["accuracy"] >= 0.95


def test_barlow_demo(tmp_path):
    result = trained(tmp_path, "--model", "barlow")
    assert result["val"]["age_mae"] < result["val"]["age_mae_untrained"] < result["val"]["age_mae_constant"] / 2
    assert not result["warnings"]


def test_barlow_runs_on_real_scans_at_full_size(shared, tmp_path):
    flags = ["--data", shared("data/mri-ixi/ixi.tar.gz"), "--size", "99x117x95", "--target", "age", "--max-steps", 2]
    result = trained(tmp_path, "--model", "barlow", *flags, "--accumulate", 4, "--recompute")
    assert result["steps"] == 2
    assert 0 < result["val"]["age_mae"] < 30


def test_a_uvae_learns_lungs_and_segments_other_x_rays(shared, tmp_path):
    lungs, other = shared("data/cxr-montgomery-shenzhen/lungs.tar.gz"), shared("data/cxr-radiologist")
    run = tmp_path / "run"
    assert trained(run, "--model", "uvae", "--data", lungs)["val"]["dice"] >= 0.95
    scored = command(sys.executable, "-m", "anyrank", "eval", run, "--data", other / "cxr.tar.gz").wait().output
    assert json.loads(scored.splitlines()[-1])["dice"] >= 0.8
    command(sys.executable, "-m", "anyrank", "predict", run, other / "originals", "--out", tmp_path).wait()
    sizes = {file.stem: ImageOps.exif_transpose(Image.open(file)).size for file in other.glob("originals/images/*")}
    assert len(sizes) == 6
    assert {name: Image.open(tmp_path / f"images/{name}_mask.png").size for name in sizes} == sizes


@pytest.mark.timeout(3000)
def test_with_shards_a_moved_training_on_lungs_has_the_hash_of_an_unbroken_one(shared, tmp_path):
    lungs = shared("data/cxr-montgomery-shenzhen/lungs.tar.gz")
    flags = ["--model", "uvae", "--data", lungs, "--shards", 4, "--resume"]
    unbroken = start_training(tmp_path / "unbroken", *flags)
    for processes, limit in [(3, ["--max-steps", 100]), (1, ["--max-steps", 250]), (2, [])]:
        start_training(tmp_path / "moved", *flags, *limit, processes=processes).wait(seconds=2400)
        assert summary(tmp_path / "moved")["processes"] == processes
    unbroken.wait(seconds=2400)

    result = summary(tmp_path / "moved")
    print(f"After {result['steps']} steps, Dice is {result['val']['dice']:.3f}: {result['weights_sha256']}")
    assert_same_bits(tmp_path / "moved", tmp_path / "unbroken")
    assert result["status"] == "done"
    assert result["val"]["dice"] >= 0.95


def test_snn_on_nmnist(shared, tmp_path):
    flags = ["--model", "snn", "--data", shared("data/nmnist/nmnist.tar.gz")]
    usual = trained(tmp_path / "usual", *flags)["test"]["accuracy"]
    for_nir = trained(tmp_path / "nir", *flags, "--nir")["test"]["accuracy"]
    assert min(usual, for_nir) >= 0.9
    assert round(100 * (usual - for_nir)) <= 1


def test_learned_convolutions_beat_random_ones_on_cifar10(shared, tmp_path):
    flags = ["--model", "hebbian", "--preset", "softhebb", "--data", shared("data/cifar10-folders/cifar10.tar.gz")]
    learned, random = trained(tmp_path / "a", *flags), trained(tmp_path / "b", *flags, "--hebbian-epochs", 0)
    assert learned["test"]["accuracy"] > random["test"]["accuracy"]


def test_hebbian_on_mnist(shared, tmp_path):
    test = trained(tmp_path, "--model", "hebbian", "--preset", "quick", "--data", shared("data/mnist"))["test"]
    assert test["accuracy"] >= 0.945
    assert test["converged"] >= 0.9


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's package dataset-fashion-mnist")
def test_without_a_preset_the_hebbian_net_does_not_collapse_on_fashion_mnist(tmp_path):
    result = trained(tmp_path, "--model", "hebbian", "--data", FASHION_MNIST, "--seed", 23)
    assert result["test"]["accuracy"] >= 0.85
    assert not result["warnings"]


def test_snn_on_mnist(shared, tmp_path):
    assert (
        trained(tmp_path, "--model", "snn", "--coding", "rate", "--data", shared("data/mnist"))["test"]["accuracy"]
        >= 0.98
    )


def test_the_mixture_of_masks_on_lidc(shared, tmp_path):
    flags = ["--model", "uvae", "--probabilistic", "--flip", "both", "--data", shared("data/lidc/lidc.tar.gz")]
    assert trained(tmp_path, *flags)["test"]["ged"] <= 0.227


def test_the_probabilistic_unet_on_lidc(shared, tmp_path):
    flags = ["--model", "uvae", "--probabilistic", "--mixture", 0, "--data", shared("data/lidc/lidc.tar.gz")]
    assert trained(tmp_path, *flags)["test"]["ged"] <= 0.32


@pytest.mark.timeout(1800)
def test_a_uvae_learns_the_hippocampus(shared, tmp_path):
    data = shared("data/mri-hippocampus/hippocampus.tar.gz")
    start_training(tmp_path, "--model", "uvae", "--data", data, "--group", "group").wait(seconds=1700)
    assert summary(tmp_path)["val"]["dice"] >= 0.82
