"""The loss, the samples and the pictures of `--model uvae --probabilistic`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyrank.models import MaskMixture, ProbabilisticUNet, predicted_classes
from anyrank.models.segmentation import VALUES_AT_ONCE, full_precision, pixel_losses
from anyrank.trainers import Captioned, Cases, Pictures, Terms, rand, randn

from .common import as_rgb, file_names
from .options import UVAEOptions
from .uvae_scores import MaskBatch, MaskScores, by_rater, choose_rater

SAMPLING_STREAM = 3
DRAWN_MASKS = 4
# The energy distance has hardly a gradient until the masks overlap the raters'. The cross-entropy takes them there.
CROSS_ENTROPY_WEIGHT = 5.0

Sampler = MaskMixture | ProbabilisticUNet


def mixture_loss(model: MaskMixture, batch: MaskBatch, *, scores: MaskScores) -> Terms:
    images, masks, _ = batch
    energy, cross_entropy = model.mixture(images).losses(by_rater(masks), scores.ignore_index)
    return {"loss": energy + CROSS_ENTROPY_WEIGHT * cross_entropy, "soft_ged": energy}


def latent_loss(
    model: ProbabilisticUNet, batch: MaskBatch, keys: Tensor, *, kl_weight: float, scores: MaskScores
) -> Terms:
    """The cross-entropy is summed over the pixels, so that z is worth its KL divergence if it corrects a few."""
    images, all_masks, _ = batch
    masks = choose_rater(all_masks, keys)
    z = None
    kl = images.new_zeros(len(images))
    if model.latent:
        posterior = model.posterior(images, masks)
        z = posterior.sample(randn(keys, model.latent))
        kl = posterior.kl_divergence(model.prior(images))
    logits = model.decode(model.features(images), z)
    cross_entropy = pixel_losses(logits, masks, scores.ignore_index).sum((1, 2))
    return {"loss": cross_entropy + kl_weight * kl, "kl": kl}


def metrics(model: Sampler, batch: MaskBatch, keys: Tensor, *, options: UVAEOptions, scores: MaskScores) -> Terms:
    images, _, numbers = batch
    return {"ged": energy_distances(model, batch, keys, options, scores), **scores.terms(model(images), numbers)}


def energy_distances(
    model: Sampler, batch: MaskBatch, keys: Tensor, options: UVAEOptions, scores: MaskScores
) -> Tensor:
    """Return each image's GED. The samples of only a few images are in memory at a time."""
    images, _, numbers = batch
    values_per_image = options.samples * scores.classes * math.prod(options.size)
    images_at_once = max(1, VALUES_AT_ONCE // values_per_image)
    distances = []
    for start in range(0, len(images), images_at_once):
        rows = slice(start, start + images_at_once)
        sampled_logits = list(sample_logits(model, images[rows], keys[rows], options))
        distances.append(scores.ged(torch.stack(sampled_logits, dim=1), numbers[rows]))
    return torch.cat(distances)


def sample_masks(model: Sampler, images: Tensor, keys: Tensor, options: UVAEOptions) -> Tensor:
    """Return class indices (batch, samples, height, width)."""
    masks = [predicted_classes(logits).byte() for logits in sample_logits(model, images, keys, options)]
    return torch.stack(masks, dim=1)


def sample_logits(model: Sampler, images: Tensor, keys: Tensor, options: UVAEOptions) -> Iterator[Tensor]:
    """Yield the logits of each of --samples masks. They come one at a time, so their number costs no memory."""
    if isinstance(model, MaskMixture):
        mixture = model.mixture(images)
        quantiles = rand(keys, options.samples, stream=SAMPLING_STREAM)
        if options.stratified:
            quantiles = ((torch.arange(options.samples, device=keys.device) + 0.5) / options.samples).expand_as(
                quantiles
            )
        yield from map(mixture.sample, quantiles.unbind(1))
        return
    features = model.features(images)
    if not model.latent:
        yield from _cut_at_thresholds(full_precision(model.decode(features, None)), options.samples)
        return
    prior = model.prior(images)
    shape = (options.samples, model.latent)
    noise = _stratified_noise(keys, shape) if options.stratified else randn(keys, shape, stream=SAMPLING_STREAM)
    for sample_noise in noise.unbind(1):
        yield model.decode(features, prior.sample(sample_noise))


def _stratified_noise(keys: Tensor, shape: tuple[int, int]) -> Tensor:
    """A Latin hypercube: each dimension of z takes evenly spaced quantiles, in its own random order."""
    order = rand(keys, shape, stream=SAMPLING_STREAM).argsort(dim=1, stable=True)
    return torch.special.ndtri((order + 0.5) / shape[0])


def _cut_at_thresholds(logits: Tensor, count: int) -> Iterator[Tensor]:
    """The baseline without a latent: the foreground is where its probability exceeds each of `count` thresholds."""
    for index in range(count):
        threshold = logits.new_full((), (index + 0.5) / count).logit()
        if logits.shape[1] == 1:
            yield logits - threshold
        else:
            # The background's logit is set so that it wins where all other classes together are below the threshold.
            foreground = logits[:, 1:]
            foreground_odds = foreground.logsumexp(1, keepdim=True) - logits[:, :1]
            background = foreground.amax(1, keepdim=True) + threshold - foreground_odds
            yield torch.cat([background, foreground], dim=1)


def disagreement(masks: Tensor) -> Tensor:
    """Return how much the masks (..., count, height, width) differ at each pixel, from 0 to 1 for an even split."""
    majority = masks.mode(-3, keepdim=True).values
    return (2 * (masks != majority).float().mean(-3)).clamp(max=1)


def draw_samples(
    model: Sampler, batch: MaskBatch, options: UVAEOptions, scores: MaskScores, cases: Cases | None = None
) -> Pictures:
    images, masks, _ = batch
    keys = torch.arange(len(images), device=images.device)
    samples = sample_masks(model, images, keys, options)
    distances = energy_distances(model, batch, keys, options, scores).tolist()
    raters = by_rater(masks)
    if scores.ignore_index is not None:
        raters = raters.masked_fill(raters == scores.ignore_index, 0)

    tiles = []
    for image, its_raters, its_samples in zip(images.float().cpu(), raters.cpu(), samples.cpu(), strict=True):
        tiles.append(torch.cat([_draw_column(image, its_raters), _draw_column(image, its_samples)], dim=2))
    names = file_names(cases, len(images))
    captions = [f"GED {distance:.3f} {name}" for distance, name in zip(distances, names, strict=True)]
    title = "Raters' masks on the left and sampled masks on the right. Red, in the last row, is where they disagree"
    return {title: Captioned(torch.stack(tiles), captions)}


def _draw_column(image: Tensor, masks: Tensor) -> Tensor:
    """Draw a few of the `masks` on the image, and then the disagreement of all of them."""
    tiles = [as_rgb(image, mask) for mask in masks[:DRAWN_MASKS]]
    tiles += [torch.ones_like(tiles[0])] * (DRAWN_MASKS - len(tiles))
    red = torch.tensor([1.0, 0.0, 0.0]).view(3, 1, 1)
    tiles.append(torch.lerp(as_rgb(image), red, disagreement(masks)))
    return torch.cat(tiles, dim=1)
