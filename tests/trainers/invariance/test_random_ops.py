"""torch's own random calls, redrawn from keys."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from anyrank.trainers.batching.rng import fold_in
from anyrank.trainers.invariance.randomness.per_sample import PerSampleRNGMode
from anyrank.trainers.recipe import RecipeFunction


def run(draws, function, keys, width=2000):
    x = torch.ones(len(keys), 2, width, requires_grad=True)
    with draws.using_keys(keys):
        return x, RecipeFunction(function)(x, keys=keys)


def taught(function):
    draws, records = PerSampleRNGMode(), ([], [])
    for record, samples in zip(records, (2, 3), strict=True):
        with draws.recording(record):
            run(draws, function, torch.arange(samples))
    draws.learn(*records)
    return draws


@pytest.mark.parametrize(
    ("function", "mean", "std"),
    [
        (lambda x: torch.rand(x.shape), 0.5, math.sqrt(1 / 12)),
        (lambda x: torch.empty_like(x).uniform_(1, 4), 2.5, math.sqrt(9 / 12)),
        (lambda x: torch.randn_like(x), 0, 1),
        (lambda x: torch.normal(3 * x, 2), 3, 2),
        (lambda x: torch.empty(x.shape).normal_(1, 3), 1, 3),
        (lambda x: torch.bernoulli(0.2 * x), 0.2, 0.4),
        (lambda x: torch.empty(x.shape).exponential_(2), 0.5, 0.5),
        (lambda x: torch.randint(3, 6, x.shape), 4, math.sqrt(2 / 3)),
        (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.5),
        (lambda x: F.dropout(x.transpose(0, 1), 0.2).transpose(0, 1), 1, 0.5),
        (lambda x: F.dropout(x.flatten(0, 1), 0.2).view(x.shape), 1, 0.5),
    ],
)
def test_keeps_the_distribution_and_follows_the_sample_whatever_the_batch_or_padding(function, mean, std):
    draws, keys = taught(function), fold_in(7, torch.arange(10))
    values = run(draws, function, keys)[1].double()
    assert (values.mean().item(), values.std().item()) == pytest.approx((mean, std), abs=0.03 * std)
    assert (values.flatten(1).corrcoef() - torch.eye(10)).abs().max() < 0.07
    assert torch.equal(run(draws, function, keys[[8, 2]], width=5)[1].double(), values[[8, 2], :, :5])


@pytest.mark.parametrize("dropout", [F.dropout, lambda x: torch.native_dropout(x, 0.5, True)[0]])
def test_the_gradient_has_the_same_mask(dropout):
    x, y = run(taught(dropout), dropout, torch.arange(4))
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_each_call_gets_other_noise_even_from_one_line():
    twice = nn.Sequential(nn.Dropout(), nn.Dropout())
    _, y = run(taught(twice), twice, torch.arange(8))
    assert (y > 0).double().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.randperm(len(x)),
        lambda x: torch.poisson(x),
        lambda x: torch.rand(len(x), len(x)),
        lambda x: [torch.rand(()) for _ in x],
        lambda x: torch.rand(x.shape, generator=torch.Generator()),
        lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    ],
)
def test_what_cannot_be_keyed_soundly_is_left_alone_and_named(function):
    draws = taught(function)
    assert [draw.location.file for draw in draws.unkeyed_ops] == [__file__]
    assert {plan.batch_axis for plan in draws.plans.values()} == {None}


def many_kinds_of_draws(x):
    compiled_dropout = torch.compile(F.dropout, backend="aot_eager")  # The user's own compiling must not undo the keys.
    heads = x.view(len(x), 2, 40, 50)
    with torch.autocast("cpu", torch.bfloat16):
        attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
    noise = torch.randint(5, x.shape) + torch.rand(x.shape) + torch.normal(x, 1) + torch.rand(())
    return compiled_dropout(x) + attended.flatten(2) + torch.native_dropout(x, 0.2, True)[0] + noise


def test_training_sees_only_the_random_ops_and_draws_what_the_dry_run_does(monkeypatch):
    draws = taught(many_kinds_of_draws)
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        x, y = run(draws, many_kinds_of_draws, torch.arange(4))
        results.append([y, *torch.autograd.grad(y.sum(), x)])
        draws.begin_training(compiles=False)
    torch.testing.assert_close(*results, rtol=0, atol=0)

    seen = []
    monkeypatch.setattr(
        PerSampleRNGMode,
        "__torch_dispatch__",
        lambda _, op, _types, args=(), kwargs=None: seen.append(op) or op(*args, **kwargs or {}),
    )
    run(draws, lambda x: torch.randn_like(x.sin() + 1), torch.arange(4))
    torch.randn(3)
    assert seen == [torch.ops.aten.randn_like.default]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_dropout_beside_flex_attention_follows_the_sample():
    def attend(x):
        heads = x.detach()[:, None, :, :16]  # On a CPU, flex_attention has no backward pass.
        return F.dropout(flex_attention(heads, heads, heads), 0.5)

    draws = taught(attend)
    draws.begin_training(compiles=False)
    keys = fold_in(7, torch.arange(6))
    values = run(draws, attend, keys)[1]
    assert 0.3 < values.count_nonzero() / values.numel() < 0.7
    assert torch.equal(run(draws, attend, keys[[4, 1]])[1], values[[4, 1]])
