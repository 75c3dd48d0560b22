"""Volumes with masks, as users have them."""

import json

import nibabel
import numpy as np
import pytest
import torch
from files import dicom_series, mask_folders, masked_scan, nifti, small_scan_set

from anyrank.config.validation import check_options
from anyrank.data import DataError, load_volume_segmentation
from anyrank.trainers import UsageError
from anyrank.zoo.options import UVAEOptions

AFFINE = np.diag([1, 1, 2.5, 1])


def read(root, **settings):
    return load_volume_segmentation(root, **{"val_fraction": 0} | settings)


def write(root, image="images/{}.nii.gz", mask="masks/{}.nii.gz", count=3, change=lambda voxels: voxels):
    for number in range(count):
        voxels, labels = masked_scan(number)
        save(root / image.format(number), change(voxels))
        save(root / mask.format(number), labels)
    return root


def save(path, voxels):
    if ".nii" in path.name:
        return nifti(path, voxels, AFFINE)
    sitk = pytest.importorskip("SimpleITK")
    if not path.suffix:
        return dicom_series(path, voxels, AFFINE, patient=str(path))
    image = sitk.GetImageFromArray(voxels.T)
    image.SetSpacing((1, 1, 2.5))
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))  # ITK's coordinates grow to the left and the back.
    path.parent.mkdir(parents=True, exist_ok=True)
    return sitk.WriteImage(image, str(path))


def assert_has_the_clean_scans(parts):
    assert (len(parts.train), parts.spacing, parts.classes) == (3, (1, 1, 2.5), ["0", "1", "2"])
    for number in range(3):
        voxels, mask = masked_scan(number)
        scan, masks = parts.train.plain(number)
        np.testing.assert_allclose(scan[0], (voxels - voxels.mean()) / voxels.std(), atol=3e-3)
        assert np.array_equal(masks[0], mask)
        assert np.array_equal(parts.full_size_masks[number][0], mask)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("imagesTr/case_{}.nii.gz", "labelsTr/case_{}.nii.gz"),
        ("imagesTr/case_{}_0000.nii.gz", "labelsTr/case_{}.nii.gz"),
        ("imagesTr/amos_000{}.nii.gz", "labelsTr/amos_000{}.nii.gz"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("{0}/T2 of {0}.nrrd", "{0}/Segmentation.seg.nrrd"),
        ("p{}.nii", "p{}_seg.nii"),
        ("p{}.nrrd", "p{}.seg.nrrd"),
        ("images/{}.mha", "labels/{}.nii"),
        ("images/p{}", "masks/p{}.nrrd"),
        ("p{}/dicom", "p{}/mask.nii.gz"),
        ("p{}", "p{}/mask.nii.gz"),
        ("p{0}", "p{0}/p{0}_mask.nii.gz"),
    ],
)
def test_each_layout_and_format_gives_the_same_scans_and_is_taken_for_volumes(image, mask, tmp_path):
    assert_has_the_clean_scans(read(write(tmp_path, image, mask)))
    assert check_options(UVAEOptions, {"model": "uvae", "data": str(tmp_path)}).size == (128, 128, 128)


def test_a_lone_scan_does_not_take_a_mask_of_another_name(tmp_path):
    with pytest.raises(DataError, match="it has no mask"):
        read(write(tmp_path, "images/a{}.nii", "masks/b{}.nii", count=1))


def test_the_order_and_the_direction_of_a_files_axes_do_not_matter(tmp_path):
    write(tmp_path)
    for name, axes in (("images/0", [[2, -1], [0, 1], [1, -1]]), ("masks/1", [[1, 1], [0, -1], [2, 1]])):
        file = tmp_path / f"{name}.nii.gz"
        nibabel.save(nibabel.load(file).as_reoriented(axes), file)
    assert_has_the_clean_scans(read(tmp_path))


def test_channels_may_be_files_or_a_fourth_axis_and_take_their_names_from_the_dataset(tmp_path):
    write(tmp_path / "a", "imagesTr/c{}.nii", "labelsTr/c{}.nii", change=lambda voxels: np.stack([voxels, -voxels], 3))
    write(tmp_path / "b", "imagesTr/c{}_0000.nii", "labelsTr/c{}.nii")
    write(tmp_path / "b", "imagesTr/c{}_0001.nii", "labelsTr/c{}.nii", change=np.negative)
    (tmp_path / "a/dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "head", "2": "body"}}))
    stacked, separate = read(tmp_path / "a"), read(tmp_path / "b")
    assert (stacked.shape, stacked.classes) == ((2, 16, 16, 16), ["background", "head", "body"])
    assert torch.equal(stacked.train.plain(1)[0], separate.train.plain(1)[0])


def test_a_scan_with_another_spacing_is_resampled_and_keeps_its_own_mask_for_the_scores(tmp_path):
    voxels, mask = masked_scan(0)
    nifti(write(tmp_path) / "images/0.nii.gz", voxels.repeat(2, 1), AFFINE * [1, 0.5, 1, 1])
    nifti(tmp_path / "masks/0.nii.gz", mask.repeat(2, 1), AFFINE * [1, 0.5, 1, 1])
    parts = read(tmp_path)
    assert np.array_equal(parts.train.plain(0)[1][0], mask)
    assert np.corrcoef(parts.train.plain(0)[0].ravel(), voxels.ravel())[0, 1] > 0.97
    assert np.array_equal(parts.full_size_masks[0][0], mask.repeat(2, 1))
    assert read(tmp_path, spacing=(2, 2, 5)).train.plain(0)[0].shape == (1, 6, 7, 5)


def test_ct_keeps_its_levels_from_scan_to_scan(tmp_path):
    write(tmp_path, change=lambda voxels: voxels - 1000)
    voxels, _ = masked_scan(0)
    voxels[:, 10:] = 3000  # Metal would change the mean and the variance.
    save(tmp_path / "images/0.nii.gz", voxels - 1000)
    parts = read(tmp_path)
    ((low, high),) = parts.windows
    assert (low, high) == pytest.approx((-1000, 450), abs=10)
    expected = 4 * ((voxels - 1000).clip(low, high) - low) / (high - low) - 2
    np.testing.assert_allclose(parts.train.plain(0)[0][0], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "change", "affine", "cause"),
    [
        ("masks", lambda mask: mask[1:], AFFINE, "it is 12x14x10, but .* is 11x14x10"),
        ("masks", lambda mask: mask, np.eye(4), "another spacing, origin or direction"),
        ("masks", lambda mask: mask / 3, AFFINE, "whole numbers"),
        ("images", lambda mask: np.stack([mask, mask], 3), AFFINE, "time series"),
        ("images masks", lambda mask: mask, AFFINE * [1000, 1000, 1000, 1], "Check the units"),
        ("images masks", lambda mask: mask, AFFINE / [1000, 1000, 1000, 1], "Check the units"),
    ],
)
def test_a_pair_that_does_not_fit_is_named_with_its_cause_or_skipped(name, change, affine, cause, tmp_path):
    write(tmp_path)
    for folder in name.split():
        nifti(tmp_path / folder / "1.nii.gz", change(masked_scan(1)[1]), affine)
    with pytest.raises(DataError, match=f"1.nii.gz: .*{cause}"):
        read(tmp_path)
    assert len(read(tmp_path, skip_bad=True).train) == 2


@pytest.mark.parametrize("kind", ["bids", "dicom"])
def test_a_patients_scans_stay_on_one_side(kind, tmp_path):
    pytest.importorskip("SimpleITK")
    for number in range(12):
        voxels, mask = masked_scan(number)
        name = f"sub-{'abcdef'[number % 6]}_{'xy'[number // 6]}" if kind == "bids" else f"{number:02}"
        save(tmp_path / f"masks/{name}.nii", mask)
        if kind == "bids":
            save(tmp_path / f"images/{name}.nii", voxels)
        else:
            dicom_series(tmp_path / f"images/{name}", voxels, AFFINE, patient=str(number % 6))
    for seed in range(4):
        parts = read(tmp_path, val_fraction=0.4, seed=seed)
        patients = [{row // 2 if kind == "bids" else row % 6 for row in part.rows} for part in (parts.train, parts.val)]
        assert patients[0].isdisjoint(patients[1])


def test_half_of_the_patches_find_a_tiny_object_and_each_matches_its_mask(tmp_path):
    mask = np.zeros((60, 50, 6), np.uint8)
    mask[30:, :, :] = 1
    mask[3, 47, 2] = 2
    for split in ("train", "val"):
        nifti(tmp_path / split / "a.nii", mask * 10.0 + len(split))
        nifti(tmp_path / split / "a_mask.nii", mask)
    parts = read(tmp_path, size=(8, 8, 8))
    torch.manual_seed(0)
    patches, masks, _ = map(torch.stack, zip(*(parts.train[0] for _ in range(400)), strict=True))
    assert (masks == 2).flatten(1).any(1).double().mean() == pytest.approx(0.25, abs=0.06)  # Two classes share a half.
    assert torch.equal(patches > 0, masks > 0)
    assert len(masks.unique(dim=0)) > 20
    assert torch.equal(parts.val[0][0], parts.val[0][0])


def test_slices_beside_their_volumes_are_still_images(tmp_path):
    nifti(mask_folders(tmp_path) / "originals/scan.nii", masked_scan(0)[0])
    assert check_options(UVAEOptions, {"model": "uvae", "data": str(tmp_path)}).size == (128, 128)


@pytest.mark.parametrize("given", [{"probabilistic": True}, {"occlusion": 0.5}, {"margin": 2}, {"equalize": True}])
def test_an_option_for_images_is_refused_for_volumes(given, tmp_path):
    with pytest.raises(UsageError, match="is for images"):
        check_options(UVAEOptions, {"model": "uvae", "data": str(small_scan_set(tmp_path)), "size": 16, **given})
