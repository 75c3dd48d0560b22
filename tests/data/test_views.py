"""Each augmentation of volumes against an independent reference, with each sample's own parameters."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

from anyrank import rand
from anyrank.data import add_noise, blur, crop_resize, cutout, flip, random_view, rotate, view_noise
from anyrank.data.views import VIEW_TRANSFORMS, _view

SHAPE = (2, 12, 16, 9)
POSITIONS = torch.tensor([[0, 0, 0], [0.999, 0.999, 0.999], [0.3, 0.5, 0.7]])


@pytest.fixture
def volumes():
    return torch.rand(3, *SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_each(actual, expected):
    np.testing.assert_allclose(actual, np.stack(list(expected)), atol=1e-12)


def test_flip(volumes):
    axes = torch.tensor([[True, False, False], [False, False, False], [False, True, True]])
    assert_each(flip(volumes, axes), [np.flip(volumes[0].numpy(), 1), volumes[1], np.flip(volumes[2].numpy(), (2, 3))])


def test_crop_resize_is_a_slice_and_then_interpolate(volumes):
    boxes = [np.s_[:, :9, :12, :7], np.s_[:, 6:, 8:, 5:], np.s_[:, :, :, :]]
    expected = (
        F.interpolate(v[box][None], SHAPE[1:], mode="trilinear")[0] for v, box in zip(volumes, boxes, strict=True)
    )
    assert_each(crop_resize(volumes, POSITIONS, torch.tensor([0.75, 0.5, 1])), expected)


def test_blur_is_scipys_gaussian_filter(volumes):
    def gaussian(volume, sigma):
        return ndimage.gaussian_filter(volume, (0, sigma, sigma, sigma), mode="constant")

    sigmas = [0.0, 0.4, 1.7]
    expected = (gaussian(v, s) / gaussian(np.ones(SHAPE), s) for v, s in zip(volumes, sigmas, strict=True))
    assert_each(blur(volumes, torch.tensor(sigmas, dtype=torch.float64)), expected)


def test_rotate_is_scipys_affine_transform(volumes):
    def turned(volume, degrees):
        back, centre = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().T, (np.array(SHAPE[1:]) - 1) / 2
        return [
            ndimage.affine_transform(each, back, centre - back @ centre, order=1, mode="nearest") for each in volume
        ]

    degrees = [[0, 0, 0], [0, 0, 30], [8, -5, 12]]
    assert_each(rotate(volumes, torch.tensor(degrees)), map(turned, volumes, degrees))


def test_cutout_and_noise(volumes):
    expected = volumes.clone()
    expected[0, :, :3, :4, :2] = expected[1, :, 9:, 12:, 7:] = expected[2, :, 3:6, 6:10, 5:7] = 0
    assert_each(cutout(volumes, POSITIONS), expected)
    assert_each(add_noise(volumes, torch.tensor([0, 1, 2]), volumes), [volumes[0], 2 * volumes[1], 3 * volumes[2]])


def noise_for(volumes, first=0):
    return rand(first + torch.arange(len(volumes)), view_noise(volumes.shape[1:]), dtype=volumes.dtype)


def test_a_view_is_the_transforms_in_turn(volumes):
    noise = noise_for(volumes)
    crop_at, sigma, angles, cut_at = noise[:, 6:9], 0.1 + 0.9 * noise[:, 9], 20 * noise[:, 10:13] - 10, noise[:, 14:17]
    mirrored = flip(volumes, torch.tensor([[True, False, False]] * 3))
    expected = cutout(rotate(blur(crop_resize(mirrored, crop_at), sigma), angles), cut_at)
    assert_each(random_view(volumes, noise, ["flip", "crop", "blur", "rotate", "cutout"], probability=1), expected)
    assert_each(random_view(volumes, noise, probability=0), volumes)
    assert_each(random_view(volumes[1:], noise[1:]), random_view(volumes, noise)[1:])


def test_the_gpus_whole_batch_path_equals_the_cpus():
    many = torch.rand(16, 2, 30, 50, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    noise = noise_for(many)
    assert_each(_view(many, noise, VIEW_TRANSFORMS, 0.5, 1.0), random_view(many, noise))


def test_strength_scales_the_crop_but_not_the_flip_or_the_cutout(volumes):
    noise, mirror = noise_for(volumes), torch.tensor([[True, False, False]] * 3)
    expected = cutout(crop_resize(flip(volumes, mirror), noise[:, 6:9], 0.9), noise[:, 14:17])
    assert_each(random_view(volumes, noise, ["flip", "crop", "cutout"], probability=1, strength=0.4), expected)


@pytest.mark.parametrize("name", ["flip", "crop", "blur", "rotate", "noise", "cutout"])
def test_each_transform_happens_to_half_of_the_samples(name, volumes):
    many = volumes[:1].expand(300, -1, -1, -1, -1)
    changed = (random_view(many, noise_for(many), [name]) - many).abs().flatten(1).amax(1) > 1e-12
    assert changed.double().mean() == pytest.approx(0.5, abs=0.1)


def test_a_views_noise_is_white_and_normal():
    zeros = torch.zeros(2, 1, 40, 40, 40)
    noise = noise_for(zeros)
    field = random_view(zeros, noise, ["noise"], probability=1) / (0.1 + 0.9 * noise[:, 13]).view(2, 1, 1, 1, 1)
    assert stats.kstest(field[0].flatten(), "norm").statistic < 0.02
    neighbours = torch.stack([field, *(field.roll(1, axis) for axis in (0, 2, 3, 4))]).flatten(1)
    assert neighbours.corrcoef()[0, 1:].abs().max() < 0.03


def test_a_misspelt_transform_is_refused(volumes):
    with pytest.raises(ValueError, match="no transform 'blurr'"):
        random_view(volumes, noise_for(volumes), ["blurr"])


def test_a_strength_of_zero_changes_nothing_on_either_path(volumes):
    noise = noise_for(volumes)
    for transforms in (["flip"], VIEW_TRANSFORMS):
        assert_each(random_view(volumes, noise, transforms, probability=1, strength=0), volumes)
        assert_each(_view(volumes, noise, transforms, 1.0, 0.0), volumes)
