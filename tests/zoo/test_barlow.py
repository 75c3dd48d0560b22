"""The two losses against plain whole-batch ones, through the real loop; and the probe."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jobs import largest_gap, spawn
from toys import small

import anyrank
from anyrank.arguments import parse_training
from anyrank.models import barlow_terms, linear_probe, spread, y_aware_loss
from anyrank.models.probe import PENALTIES
from anyrank.recipes import build_recipe
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.batching.sampler import GlobalBatchSampler
from anyrank.zoo.barlow import warn_of_collapse


def plain_barlow(first, second, _y):
    a, b = (F.batch_norm(z, None, None, training=True, eps=1e-5) for z in (first, second))
    correlation = torch.einsum("bi,bj->ij", a, b) / len(a)
    weights = torch.full_like(correlation, 0.0051).fill_diagonal_(1)
    return (weights * (correlation - torch.eye(len(correlation))).square()).sum()


def plain_y_aware(first, second, y, sigma=5):
    views, y, total = torch.cat([first, second]), [*y, *y], 0
    views = views - views.mean(0)
    for i, anchor in enumerate(views):
        others = [j for j in range(len(views)) if j != i]
        logits = torch.stack([F.cosine_similarity(anchor, views[j], 0) / 0.1 for j in others])
        wanted = logits.new_tensor([math.exp(-((y[i] - y[j]) ** 2) / (2 * sigma**2)) for j in others])
        total = total + F.cross_entropy(logits, wanted / wanted.sum())
    return total / len(views)


PLAIN = {"barlow": plain_barlow, "y-aware": plain_y_aware}
CUTS = [(1, False), (3, False), (3, True)]


def options_for(loss):
    """With a rate of 1, SGD's first step is the gradient."""
    flags = ["--loss", loss, "--batch-size", 7, "--optimizer", "sgd", "--lr", 1, "--warmup", 0, "--max-steps", 1]
    return parse_training([*small("barlow"), *map(str, flags), "--precision", "fp64", "--wandb", "disabled"])


def take_one_step(root, everything):
    for options in everything:
        for accumulate, recompute in CUTS:
            changes = {"accumulate": accumulate, "recompute": recompute, "threads": 1}
            anyrank.train(**options.model_dump() | changes | {"out": root / f"{options.loss}-{accumulate}-{recompute}"})


def after_a_plain_step(loss):
    with seeded_for_building(seed=0):
        recipe = build_recipe(options_for(loss))
    model, spec = recipe.model.double(), next(iter(GlobalBatchSampler(10, 7, seed=0, training=True)))
    batch = [part.double() for part in torch.utils.data.default_collate([recipe.train[i] for i in spec.indices])]
    first, second, values = recipe.loss.embed(model, batch, torch.tensor(spec.keys))
    PLAIN[loss](first, second, values[:, 0]).backward()
    assert all(parameter.grad.abs().max() > 1e-4 for parameter in model.parameters())
    return {name: parameter.detach() - parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_gradients_equal_the_whole_batchs_however_it_is_cut(processes, tmp_path):
    spawn(take_one_step, tmp_path, [options_for(loss) for loss in PLAIN], processes=processes).wait()
    for loss in PLAIN:
        expected = after_a_plain_step(loss)
        for accumulate, recompute in CUTS:
            run = anyrank.load(tmp_path / f"{loss}-{accumulate}-{recompute}")
            assert run.summary["processes"] == processes
            assert largest_gap(run.weights, expected) < 1e-9


def test_y_aware_becomes_nt_xent_when_no_two_samples_are_alike():
    first, second = torch.randn(2, 6, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    views = F.normalize(torch.cat([first, second]))
    expected = F.cross_entropy((views @ views.T / 0.1).fill_diagonal_(-math.inf), torch.arange(12).roll(6))
    assert y_aware_loss(first, second, torch.arange(6.0).double(), sigma=1e-3) == pytest.approx(expected.item())
    assert y_aware_loss(first, second, torch.full((6,), math.nan).double()) == pytest.approx(expected.item())


def test_spread_tells_both_kinds_of_collapse():
    noise = torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
    assert [float(each) for each in spread(noise)] == pytest.approx([1, 8], rel=0.03)
    assert barlow_terms(noise, noise)[0] < 1e-6
    for projections, collapsed in ((noise, False), (5 + 1e-3 * noise, True), (noise[:, :1].repeat(1, 8), True)):
        row = dict(zip(["train/spread", "train/rank"], spread(projections), strict=True))
        assert bool(warn_of_collapse(row | {"step": 100})) == collapsed


def test_a_collapsed_run_is_warned_of_once(tmp_path):
    for number in range(6):
        np.save(tmp_path / f"{number}.npy", np.arange(512.0).reshape(8, 8, 8))
    settings = {"size": 8, "width": 2, "projection": 4, "transforms": [], "epochs": 52, "wandb": "disabled"}
    settings["val_fraction"] = 0  # The scans are copies of one another, so none could be held out.
    (warning,) = anyrank.train("barlow", data=tmp_path, out=tmp_path / "run", **settings).summary["warnings"]
    assert "collapsed" in warning


def test_the_probe_is_ridge_with_the_best_left_out_penalty():
    random = np.random.RandomState(0)
    features = random.randn(40, 6) * np.arange(1, 7) + 3
    values = features[:, 0] + 2 * random.randn(40)
    scaled = (features - features[:30].mean(0)) / features[:30].std(0)

    def ridge(rows, penalty):
        x, y = scaled[rows] - scaled[rows].mean(0), values[rows] - values[rows].mean()
        weights = np.linalg.solve(x.T @ x + 6 * penalty * np.eye(6), x.T @ y)
        return (scaled - scaled[rows].mean(0)) @ weights + values[rows].mean()

    def left_out_error(penalty):
        return sum((ridge(np.delete(np.arange(30), row), penalty)[row] - values[row]) ** 2 for row in range(30))

    best = min(PENALTIES, key=left_out_error)
    assert PENALTIES[0] < best < PENALTIES[-1]
    x, y = torch.tensor(features), torch.tensor(values)
    np.testing.assert_allclose(linear_probe(x[:30], y[:30], x[30:]), ridge(np.arange(30), best)[30:], atol=1e-8)


def test_the_probe_stands_beside_its_baselines_and_sees_the_right_weights(tmp_path):
    options = parse_training([*small("barlow"), "--epochs", "2", "--precision", "fp64", "--wandb", "disabled"])
    run = anyrank.train(**options.model_dump() | {"out": tmp_path})
    with seeded_for_building(seed=0):
        recipe = build_recipe(options)
    (x, y), (unseen, truth) = (torch.utils.data.default_collate(list(part)) for part in (recipe.train, recipe.test))

    def error(model):
        predicted = linear_probe(model(x.double()).detach(), y[:, 0], model(unseen.double()).detach())
        return (predicted - truth[:, 0]).abs().mean().item()

    run.model.load_state_dict(run.best_weights)
    scores = run.summary["test"]
    assert scores["age_mae"] == pytest.approx(error(run.model))
    assert scores["age_mae_untrained"] == pytest.approx(error(recipe.model.double()))
    assert scores["age_mae_untrained"] != pytest.approx(scores["age_mae"])
    assert scores["age_mae_constant"] == pytest.approx((truth[:, 0] - y[:, 0].median()).abs().mean().item())
    assert {"sex_accuracy", "sex_accuracy_untrained", "sex_accuracy_constant"} < run.summary["val"].keys()


def test_y_aware_without_a_quantity_is_refused():
    with pytest.raises(anyrank.UsageError, match="needs a quantity"):
        anyrank.train("barlow", loss="y-aware", target=[], size=8)
