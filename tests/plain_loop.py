"""Training the cases of coupled_losses.py, with anyrank and in a plain PyTorch loop on whole batches."""

import math
from contextlib import nullcontext
from functools import cache, partial

import coupled_losses
import pytest
import torch
from coupled_losses import BATCH_SIZE, SAMPLES, build, recipe_of
from jobs import largest_gap, rows, summary, weights
from torch.utils.data import default_collate

import anyrank
from anyrank.custom.float64 import Float64Mode
from anyrank.trainers.batching.rng import seed_global_rngs
from anyrank.trainers.batching.sampler import GlobalBatchSampler

EPOCHS = 2
OPTIONS = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "precision": "fp64", "log_every": 1, "threads": 1}
OPTIONS |= {"log_with": ["none"], "guards": False}  # The cues alone must catch what begins late.
HAVE_CASTS_TO_FLOAT32 = (coupled_losses.language_model, coupled_losses.membranes)  # Their libraries do.


def train_each(root, functions, options=None):
    for function in functions:
        anyrank.train(partial(recipe_of, function), out=root / function.__name__, **OPTIONS | (options or {}))


@cache
def plain_result(case):
    """Return the weights, each step's loss and the last validation scores. The order and the seeds are anyrank's."""
    model, data, loss, collate, metrics, *_ = build(case)
    optimizer = coupled_losses.sgd([parameter for parameter in model.parameters() if parameter.requires_grad])

    def batches(epoch, training):
        sampler = GlobalBatchSampler(SAMPLES, BATCH_SIZE, seed=0, training=training)
        sampler.seek(epoch)
        for spec in sampler:
            seed_global_rngs(spec.keys[-1])
            yield (collate or default_collate)([data[index] for index in spec.indices]), spec

    def terms(function, batch, spec):
        seed_global_rngs(spec.seed)
        with Float64Mode() if case in HAVE_CASTS_TO_FLOAT32 else nullcontext():
            result = function(model, batch)
        return {
            name: value.mean() for name, value in (result if isinstance(result, dict) else {"loss": result}).items()
        }

    losses = []
    for epoch in range(EPOCHS):
        model.train()
        for batch, spec in batches(epoch, training=True):
            optimizer.zero_grad()
            value = terms(loss, batch, spec)["loss"]
            value.backward()
            optimizer.step()
            losses.append(value.item())

    model.eval()
    scores = {}
    with torch.no_grad():
        for batch, spec in batches(0, training=False):
            for name, value in (terms(loss, batch, spec) | (terms(metrics, batch, spec) if metrics else {})).items():
                scores[name] = scores.get(name, 0) + value.item() * len(spec.indices) / SAMPLES
    return model.state_dict(), losses, scores


def assert_equals_plain_loop(function, root, processes, accumulate=1):
    folder = root / function.__name__
    expected_weights, losses, scores = plain_result(function)
    assert (summary(folder)["processes"], summary(folder)["warnings"]) == (processes, [])
    assert largest_gap(weights(folder), expected_weights) < 1e-9
    assert [row["train/loss"] for row in rows(folder)] == pytest.approx(losses, abs=1e-9)
    assert summary(folder)["val"] == pytest.approx(scores, abs=1e-9)
    assert_is_split(function, folder, processes * accumulate)


def assert_is_split(function, folder, pieces):
    case = build(function)
    if pieces > 1:
        assert summary(folder)["split"].startswith("all of the work") != case.is_global
    if case.rows_per_sample:
        fifth_step = rows(folder)[4]
        assert fifth_step["train/rows"] == math.ceil(case.rows_per_sample * BATCH_SIZE / pieces)
