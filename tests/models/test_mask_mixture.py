"""The mixture of masks: its loss is the energy distance, its samples follow its weights, and it learns raters."""

import pytest
import torch
import torch.nn.functional as F

from anyrank.config.validation import check_options
from anyrank.models import MaskMixture, generalized_energy_distance, predicted_classes
from anyrank.models.mask_mixture import Mixture
from anyrank.zoo.options import UVAEOptions
from anyrank.zoo.uvae_probabilistic import sample_masks


def sure_of(masks, classes, weights):
    one_hot = F.one_hot(masks, classes).movedim(-1, 2).double()
    logits = 60 * one_hot[:, :, -1:] - 30 if classes == 2 else 60 * one_hot
    return Mixture(logits, torch.tensor(weights).double().log().expand(len(masks), -1))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("ignore_index", [None, 255])
def test_for_hard_masks_the_loss_is_the_generalized_energy_distance(classes, ignore_index):
    masks, raters = torch.randint(classes, (2, 5, 3, 6, 7), generator=torch.Generator().manual_seed(0))
    masks[:, 0] = 0
    raters[0, 1] = 0
    if ignore_index:
        raters[:, 0, 2] = ignore_index
    energy, _ = sure_of(masks, classes, [0.25, 0.5, 0.25]).losses(raters, ignore_index)
    expected = generalized_energy_distance(masks[:, [0, 1, 1, 2]], raters, classes, ignore_index)
    torch.testing.assert_close(energy, expected)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("weights", "index"), [([0.45, 0.3, 0.25], 1), ([0.1, 0.4, 0.5], 2), ([0.55, 0.4, 0.05], 0)])
def test_the_typical_mask_is_empty_or_the_majority_of_the_others(classes, weights, index):
    masks = torch.tensor([[0, 0, 0], [1, 1, 0], [0, 1, 1]]).view(1, 3, 1, 3) * (classes - 1)
    assert predicted_classes(sure_of(masks, classes, weights).typical_logits()).equal(masks[:, index])


@pytest.mark.parametrize(("given", "tolerance"), [({}, 0), ({"stratified": False}, 0.04)])
def test_samples_come_as_often_as_their_weights_say(given, tolerance):
    model = MaskMixture(classes=3, width=1)
    model.mixture = lambda images: sure_of(
        torch.arange(3).view(1, 3, 1, 1).expand(99, 3, 1, 1), 3, [0.125, 0.625, 0.25]
    )
    options = check_options(UVAEOptions, {"model": "uvae", "probabilistic": True, **given})
    samples = sample_masks(model, torch.zeros(99, 1, 1, 1), torch.arange(99), options)
    assert (samples.flatten().bincount() / samples.numel()).tolist() == pytest.approx(
        [0.125, 0.625, 0.25], abs=tolerance
    )
    assert (samples == samples[0]).all() == options.stratified


IMAGE = torch.zeros(2, 1, 8, 8)
IMAGE[..., 1:4, 1:7] = 1
IMAGE[..., 5:8, 1:7] = -1


def distances_after_training(*masks):
    """Return the GED of a trained mixture, and that of the raters' exact probabilities cut at 16 thresholds."""
    raters = torch.cat(masks, dim=1).long()
    torch.manual_seed(0)
    model = MaskMixture(width=4, depth=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        sum(model.mixture(IMAGE).losses(raters)).mean().backward()
        optimizer.step()
    options = check_options(UVAEOptions, {"model": "uvae", "probabilistic": True})
    thresholded = raters.float().mean(1, keepdim=True) > (torch.arange(16).view(-1, 1, 1) + 0.5) / 16
    samples = sample_masks(model, IMAGE, torch.arange(2), options), thresholded.long()
    return [generalized_energy_distance(each, raters).max() for each in samples]


def test_it_learns_raters_who_differ_on_whether_there_is_an_object_and_how_far_it_reaches():
    assert distances_after_training(IMAGE != 0, IMAGE < 0, IMAGE < 0, IMAGE > 2)[0] < 0.02


def test_it_beats_the_best_thresholds_where_raters_outline_different_objects():
    mixture, thresholds = distances_after_training(IMAGE > 0, IMAGE < 0, IMAGE < 0, IMAGE > 2)
    assert mixture < thresholds


@pytest.mark.parametrize(
    ("given", "masks"), [({}, 6), ({"latent": 3}, 0), ({"beta": 2}, 0), ({"unet_only": True}, 0), ({"mixture": 2}, 2)]
)
def test_the_options_of_the_latent_choose_the_probabilistic_unet(given, masks):
    assert check_options(UVAEOptions, {"model": "uvae", "probabilistic": True, **given}).mixture == masks
