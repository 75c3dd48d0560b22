"""From training on volumes to `inspect`, `eval`, `predict` and `export`."""

import nibabel
import numpy as np
import pytest
from files import dicom_series, masked_scan, nifti, small_scan_set
from jobs import summary, train
from PIL import Image
from using_runs import anyrank_, scores_in

LEARNING = ["--model", "uvae", "--size", 8, "--width", 8, "--epochs", 25, "--lr", 0.01, "--warp", 0]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return small_scan_set(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    train(out := tmp_path_factory.mktemp("run"), *LEARNING, "--data", data)
    return out


def voxels_of(file):
    return np.asarray(nibabel.load(file).dataobj)


def dice(first, second):
    return np.mean(
        [2 * ((first == n) & (second == n)).sum() / ((first == n).sum() + (second == n).sum()) for n in (1, 2)]
    )


def test_predict_writes_the_masks_that_were_scored_on_each_scans_own_grid(folder, data, tmp_path):
    anyrank_("predict", folder, data / "test", "--out", tmp_path, "--overlays")
    dices = []
    for number in range(5):
        predicted, true = tmp_path / f"images/{number}_mask.nii.gz", data / f"test/masks/{number}.nii"
        assert np.array_equal(nibabel.load(predicted).affine, nibabel.load(true).affine)
        dices.append(dice(voxels_of(predicted), voxels_of(true)))
    assert np.mean(dices) == pytest.approx(summary(folder)["test"]["dice"], abs=1e-6)
    assert np.mean(dices) > 0.85
    assert Image.open(tmp_path / "images/0_overlay.png").size == (384, 128)
    assert "from the side, the front and above" in (folder / "report.html").read_text()
    assert "exist" in anyrank_("predict", folder, data / "test", "--out", tmp_path, status=2)


@pytest.mark.slow
def test_a_dicom_series_and_a_turned_finer_scan_get_masks_in_the_right_place(folder, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    pytest.importorskip("scipy")
    voxels, mask = masked_scan(7)
    affine = np.diag([1, 1.2, 2.5, 1])
    dicom_series(tmp_path / "patient", voxels, affine)
    axes = [[2, -1], [0, 1], [1, -1]]
    finer = [
        nibabel.Nifti1Image(each.repeat(2, 2), affine * [1, 1, 0.5, 1]).as_reoriented(axes) for each in (voxels, mask)
    ]
    nibabel.save(finer[0], tmp_path / "turned.nii")
    out = tmp_path / "out"
    anyrank_("predict", folder, tmp_path / "patient", tmp_path / "turned.nii", "--out", out, "--postprocess", 1)

    assert dice(voxels_of(out / "turned_mask.nii.gz"), np.asarray(finer[1].dataobj)) > 0.8
    assert dice(voxels_of(out / "patient_mask.nii.gz"), mask) > 0.8
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "patient")))
    assert series.IsSameImageGeometryAs(sitk.ReadImage(str(out / "patient_mask.nii.gz")))


@pytest.mark.slow
def test_eval_and_further_training_keep_the_runs_spacing_on_other_data(folder, tmp_path):
    for number in range(3):
        for kind, voxels in zip(("images", "masks"), masked_scan(number), strict=True):
            nifti(tmp_path / f"data/{kind}/{number}.nii", voxels.repeat(2, 0), np.diag([0.5, 1.2, 2.5, 1]))
    assert scores_in(anyrank_("eval", folder))["dice"] == pytest.approx(summary(folder)["test"]["dice"], abs=1e-6)
    assert scores_in(anyrank_("eval", folder, "--data", tmp_path / "data"))["dice"] > 0.8
    job = train(tmp_path / "more", "--init", folder / "best.safetensors", "--data", tmp_path / "data", "--epochs", 1)
    assert "at 1x1.2x2.5 mm" in job.output


@pytest.mark.slow
def test_inspect_and_export(folder, data, tmp_path):
    output = anyrank_("inspect", "--model", "uvae", "--data", data, "--out", tmp_path)
    assert "1x16x16x16 patches of volumes at 1x1.2x2.5 mm" in output
    assert "are empty" not in output
    pytest.importorskip("onnxruntime")
    assert "inputs (batch, 1, 8, 8, 8)" in anyrank_("export", folder, "--out", tmp_path)
