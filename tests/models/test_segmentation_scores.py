"""Ignored pixels, absent classes, the generalized energy distance and the Probabilistic U-Net's samples."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from anyrank.data import warp
from anyrank.models import UVAE, ProbabilisticUNet, dice, generalized_energy_distance, segmentation, segmentation_loss
from anyrank.models.probabilistic_unet import Gaussian
from anyrank.models.segmentation import classes_at_size, count_overlaps
from anyrank.zoo.options import UVAEOptions
from anyrank.zoo.uvae_probabilistic import disagreement, sample_masks
from anyrank.zoo.uvae_scores import choose_rater


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def logits_for(masks, classes):
    return F.one_hot(masks, classes).movedim(-1, 1).float()


@pytest.mark.parametrize("num_logits", [1, 4])
def test_ignored_pixels_count_in_neither_loss_nor_dice(num_logits):
    logits = torch.randn(2, num_logits, 6, 8, requires_grad=True)
    masks = torch.randint(max(2, num_logits), (2, 6, 8), dtype=torch.uint8)
    masks[:, 4:] = 255
    for score in (segmentation_loss, dice):
        torch.testing.assert_close(score(logits, masks, 255), score(logits[:, :, :4], masks[:, :4]))
    segmentation_loss(logits, masks, 255).sum().backward()
    assert not logits.grad[:, :, 4:].any()
    assert segmentation_loss(logits, torch.full_like(masks, 255), 255).tolist() == [0, 0]


def test_warping_fills_with_the_ignored_index():
    masks = torch.full((1, 8, 8), 3, dtype=torch.uint8)
    _, warped = warp(torch.ones(1, 1, 8, 8), masks, torch.zeros(1, 5), 0.3, fill=255)
    assert warped.unique().tolist() == [3, 255]


@pytest.mark.parametrize("include_background", [False, True])
def test_dice_and_iou_equal_monais(include_background):
    metrics = pytest.importorskip("monai.metrics")
    predicted = torch.randint(5, (6, 7, 9)) % torch.tensor([1, 1, 3, 2, 5, 5]).view(6, 1, 1)
    masks = torch.randint(5, (6, 7, 9)) % torch.tensor([1, 3, 1, 4, 2, 5]).view(6, 1, 1)
    overlaps = count_overlaps(predicted, masks, 6).from_class(0 if include_background else 1)
    for ours, monais in ((overlaps.dice(), metrics.DiceMetric), (overlaps.iou(), metrics.MeanIoU)):
        metric = monais(include_background=include_background)
        each = metric(logits_for(predicted, 6), logits_for(masks, 6)).nanmean(1)
        torch.testing.assert_close(ours.float(), each, equal_nan=True)
        assert ours.nanmean().item() == pytest.approx(metric.aggregate().item())


def test_large_masks_give_the_same_in_pieces(monkeypatch):
    logits = torch.randn(5, 6, 8)
    masks = torch.randint(5, (2, 20, 31))
    resized = F.interpolate(logits[None], (20, 31), mode="bilinear").argmax(1)
    distance = generalized_energy_distance(resized[None], masks[None], 5)
    monkeypatch.setattr(segmentation, "VALUES_AT_ONCE", 100)
    assert torch.equal(classes_at_size(logits, (20, 31)), resized[0])
    both = [((resized == label) & (masks == label)).sum((1, 2)) for label in range(5)]
    assert torch.equal(count_overlaps(resized.expand_as(masks), masks, 5).intersection, torch.stack(both, dim=1))
    assert generalized_energy_distance(resized[None], masks[None], 5) == distance


def test_the_energy_distance_equals_its_definition():
    def distance(first, second):
        union = (first | second).sum()
        return 1 - (first & second).sum() / union if union else 0

    def mean_distance(firsts, seconds):
        return sum(distance(*pair) for pair in itertools.product(firsts, seconds)) / len(firsts) / len(seconds)

    samples, raters = torch.rand(5, 6, 6) < 0.4, torch.rand(3, 6, 6) < 0.4
    samples[:2] = raters[0] = False
    expected = 2 * mean_distance(samples, raters) - mean_distance(samples, samples) - mean_distance(raters, raters)
    assert generalized_energy_distance(samples[None].byte(), raters[None].byte()).item() == pytest.approx(expected)
    assert generalized_energy_distance(raters[None].byte(), raters[None].byte()).item() == pytest.approx(0, abs=1e-12)


def test_the_kl_divergence_equals_torchs():
    posterior, prior = (Gaussian(*torch.randn(2, 4, 3)) for _ in range(2))
    normals = [Normal(each.mean, (each.log_var / 2).exp()) for each in (posterior, prior)]
    torch.testing.assert_close(posterior.kl_divergence(prior), kl_divergence(*normals).sum(1))


def test_every_rater_is_chosen_about_equally_often():
    masks = torch.arange(4).view(1, 4, 1, 1).expand(4000, -1, 1, 1)
    assert choose_rater(masks, torch.arange(4000)).flatten().bincount().tolist() == pytest.approx([1000] * 4, abs=90)


@pytest.mark.parametrize("classes", [2, 4])
def test_without_a_latent_the_samples_are_the_probabilities_cut_at_thresholds(classes):
    model = ProbabilisticUNet(classes=classes, width=2, latent=0).eval()
    logits = 3 * torch.randn(2, 1 if classes == 2 else classes, 9, 7)
    model.decode = lambda features, z: logits
    options = UVAEOptions(model="uvae", probabilistic=True, samples=4)
    samples = sample_masks(model, torch.rand(2, 1, 9, 7), torch.arange(2), options)
    foreground = logits.sigmoid() if classes == 2 else 1 - logits.softmax(1)[:, :1]
    assert torch.equal(samples > 0, foreground > torch.tensor([0.125, 0.375, 0.625, 0.875]).view(4, 1, 1))


def test_disagreement_runs_from_none_to_an_even_split():
    masks = torch.tensor([[0, 2, 0, 1], [0, 2, 0, 1], [0, 2, 0, 0], [0, 2, 1, 0]]).view(4, 1, 4)
    assert disagreement(masks).tolist() == [[0, 0, 0.5, 1]]


@pytest.mark.parametrize(("latent", "sees_far"), [(0, False), (4, True)])
def test_a_shallow_unet_sees_the_far_corner_only_through_its_latent(latent, sees_far):
    images = torch.rand(1, 1, 64, 64, requires_grad=True)
    UVAE((64, 64), width=4, latent=latent, depth=1).eval()(images).logits[..., :4, :4].sum().backward()
    assert images.grad[..., :8, :8].any()
    assert images.grad[..., 32:, 32:].any() == sees_far
