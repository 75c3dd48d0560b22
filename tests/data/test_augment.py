import pytest
import torch

from anyrank.data import OCCLUSION_NOISE, occlude, perturb_events, warp


@pytest.mark.parametrize(("side", "covered"), [(0.1, "l"), (0.3, "r"), (0.6, "t"), (0.9, "b")])
def test_a_half_is_set_to_085(side, covered):
    noise = torch.zeros(1, OCCLUSION_NOISE)
    noise[0, 2] = side
    expected = torch.zeros(1, 2, 4, 6)
    {"l": expected[..., :3], "r": expected[..., 3:], "t": expected[:, :, :2], "b": expected[:, :, 2:]}[covered].fill_(
        0.85
    )
    assert torch.equal(occlude(torch.zeros(1, 2, 4, 6), noise), expected)


@pytest.mark.parametrize(("count", "discs"), [(0.0, 10), (0.5, 15), (0.999, 20)])
def test_ten_to_twenty_soft_discs_are_added(count, discs):
    places = torch.cartesian_prod(torch.linspace(0.125, 0.875, 4), torch.linspace(0.1, 0.9, 5))
    noise = torch.cat([torch.tensor([0, 0.9, 0, count]), *places.T, torch.zeros(20)])
    added = occlude(torch.full((1, 1, 200, 200), 0.2), noise[None])[0, 0] - 0.2
    rows, columns = (places * 200).long().T
    assert (added[rows, columns] > 0.2).sum() == discs
    assert added.diff().abs().max() < 0.05


def test_occlusion_hits_the_given_share_and_treats_samples_apart():
    torch.manual_seed(0)
    images, noise = torch.rand(400, 1, 9, 8), torch.rand(400, OCCLUSION_NOISE)
    occluded = occlude(images, noise, 0.3)
    assert (occluded != images).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.06)
    assert 0 <= occluded.min() < occluded.max() <= 1
    torch.testing.assert_close(occluded[5:9], occlude(images[5:9], noise[5:9], 0.3))


def test_an_image_and_its_mask_are_warped_alike():
    (masks := torch.zeros(3, 8, 16, dtype=torch.uint8))[:, 2:6, 7:9] = 2
    noise = torch.tensor([[0.5] * 5, [0.5625, 0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5, 0.5 + torch.pi / 8]])
    images, warped = warp(masks[:, None] / 2, masks, noise, 2)
    (turned := torch.zeros_like(masks[0]))[3:5, 6:10] = 2
    assert torch.equal(warped, torch.stack([masks[0], masks[0].roll(-4, 1), turned]))
    torch.testing.assert_close(images[:, 0], warped / 2)


def perturbed(noise, **limits):
    """What becomes of one event on each pixel of a 9x9 sensor, as rows of y, x and count."""
    pixels = torch.cartesian_prod(torch.arange(9), torch.arange(9)).T
    events = torch.cat([torch.full((2, 81), 1), pixels, torch.full((1, 81), 3)]).short()
    result = perturb_events(torch.stack([events, events]), torch.tensor([noise, [0.5] * 7 + [0]]), (9, 9), **limits)
    assert torch.equal(result[1], events)
    assert torch.equal(result[0, :2], events[:2])
    return (*pixels, *result[0, 2:])


def test_events_are_moved_turned_stretched_and_erased():
    y, x, *after = perturbed([0, 0.7, *[0.5] * 6], shift=2)
    assert torch.equal(torch.stack(after[:2]), torch.stack([y - 2, x + 1]))
    y, x, *after = perturbed([*[0.5] * 4, 0.75, *[0.5] * 3], rotate=180)
    assert torch.equal(torch.stack(after[:2]), torch.stack([8 - x, y]))
    y, x, *after = perturbed([0.5, 0.5, 0.9, *[0.5] * 5], zoom=0.5)
    assert torch.equal(torch.stack(after[:2]), torch.stack([(4 + 1.4 * (y - 4)).round().long(), x]))
    y, x, *after = perturbed([*[0.5] * 5, 0, 0.99, 0.9], erase=0.5)
    assert torch.equal(after[2], 3 * ~((y < 4) & (x >= 4) & (x < 8)))
