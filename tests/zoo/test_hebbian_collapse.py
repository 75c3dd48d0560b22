"""The share of units that win, and the warning when a Hebbian layer collapses."""

import pytest
import torch
from torch import nn

import anyrank
from anyrank.config.validation import check_options
from anyrank.custom.adapter import adapt_recipe
from anyrank.data import load_images
from anyrank.models import KrotovRule, Layerwise, OjaRule, SoftHebbRule
from anyrank.models.winners import has_collapsed
from anyrank.trainers import Options
from anyrank.trainers.checkpoint.migrations import migrate_checkpoint
from anyrank.zoo import hebbian
from anyrank.zoo.options import HebbianOptions


@pytest.fixture(scope="module")
def data():
    return load_images(None)


def build(data, /, **given):
    torch.manual_seed(0)
    return hebbian.recipe(check_options(HebbianOptions, {"model": "hebbian", **given}), data)


def validation_row(recipe):
    wins = recipe.metrics(recipe.model.eval(), recipe.val.unseeded_batch(range(len(recipe.val))))
    scores = recipe.summarize(recipe.model, {name: value.mean(0) for name, value in wins.items()})
    return {f"val/{name}": float(value) for name, value in scores.items()}


def collapse(weight):
    weight.fill_(-1)
    weight[3] = 1


def test_wins_are_shares_of_each_samples_patches_by_the_rules_own_currents():
    weight = torch.tensor([[1.0, 1.0], [1.6, 0.0], [-1.0, 0.0]])
    inputs = torch.tensor([[[1.0, 1.0], [-1.0, 0.0]]])
    assert KrotovRule(p=2).wins(weight, inputs).tolist() == [[0.5, 0, 0.5]]
    assert KrotovRule(p=3).wins(weight, inputs).tolist() == [[0, 0.5, 0.5]]


def test_a_collapse_of_krotovs_layer_is_named(data):
    recipe = build(data)
    assert recipe.diagnose(validation_row(recipe)) is None
    collapse(recipe.model.weight)
    row = validation_row(recipe)
    assert (row["val/winning"], row["val/top_share"]) == (0.01, 1)
    assert "--delta" in recipe.diagnose(row)
    assert recipe.diagnose({"train/loss": 1.0}) is None


@pytest.mark.parametrize(("rule", "advice"), [("krotov", "delta"), ("softhebb", "inverse_temperature"), ("oja", None)])
def test_a_collapse_in_a_stack_names_its_layer(rule, advice, data):
    recipe = build(data, layers=["conv,8,stride=4", f"linear,20,rule={rule}"])
    assert recipe.diagnose(validation_row(recipe)) is None
    collapse(recipe.model.blocks[1].synapses.weight)
    row = validation_row(recipe)
    assert row["val/winning_1"] > 0.5
    assert row["val/winning_2"] == 0.05
    warning = recipe.diagnose(row)
    if advice:
        assert "layer 2" in warning
        assert advice in warning
    else:
        assert warning is None


def test_few_samples_or_few_clusters_are_no_collapse():
    assert not has_collapsed(1, 1.0, units=400, samples=5, classes=2)
    assert not has_collapsed(2, 0.5, units=400, samples=1000, classes=2)
    assert has_collapsed(2, 0.5, units=400, samples=1000, classes=10)


@pytest.mark.parametrize(
    ("given", "preset", "delta"),
    [
        ({"data": "x"}, "general", 0.4),
        ({"data": "x", "hidden": 50}, "quick", 0.1),
        ({"data": "x", "preset": "quick"}, "quick", 0.4),
        ({"data": "x", "layers": ["linear,9"]}, "quick", 0.4),
        ({}, "quick", 0.4),
    ],
)
def test_only_a_command_without_a_preset_gets_settings_that_do_not_collapse(given, preset, delta):
    options = check_options(HebbianOptions, {"model": "hebbian", **given})
    assert (options.preset, options.delta) == (preset, delta)
    assert check_options(HebbianOptions, options.stored()) == options


def test_a_small_dataset_gets_more_epochs_unless_they_are_given(data):
    def epochs(**given):
        return [phase.epochs for phase in build(data, preset="general", data="x", batch_size=8, **given).phases]

    enough = -(-1000 // -(-len(data.train) // 8))
    assert 3 < enough < 50
    assert epochs() == [enough, enough]
    assert epochs(epochs=2) == [enough, 2]
    assert epochs(hebbian_epochs=0) == [enough]


def two_convolutions(between=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 16, 5, stride=2), between(), nn.Conv2d(16, 48, 3, stride=2))


@torch.no_grad()
def learn(layerwise, model, images):
    for batch in images.split(8):
        for name, change in layerwise.change(model, layerwise.statistics(model, batch), len(batch)).items():
            model.get_parameter(name).add_(change, alpha=0.04)
    shares = {name: wins.mean(0) for name, wins in layerwise.wins(model, images).items()}
    return {f"val/{name}": float(score) for name, score in layerwise.summarize(shares).items()}


@pytest.mark.parametrize(("rule", "winning"), [(KrotovRule(), 0.5), (SoftHebbRule(), 0.2)])
def test_own_convolutions_on_plain_pixels_do_not_collapse(rule, winning, data):
    images = 0.3 + data.train.unseeded_batch(range(400))[0] / 2  # A photo has no black ground.
    for center in (True, False):
        model = two_convolutions()
        layerwise = Layerwise({"0": rule, "2": rule}, center=center)
        row = learn(layerwise, model, images)
        warning = layerwise.diagnose(model, row, samples=len(images))
        if center:
            assert min(row["val/winning_0"], row["val/winning_2"]) > winning
            assert warning is None
        else:
            assert "has collapsed" in warning


def test_centering_is_the_same_however_a_batch_is_cut_and_spares_normalized_inputs():
    images = torch.rand(4, 1, 13, 13, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    images[1] -= 0.5
    layerwise = Layerwise({"0": KrotovRule(), "2": KrotovRule()})
    model = two_convolutions(lambda: nn.BatchNorm2d(16)).double().eval()
    whole = layerwise.statistics(model, images)
    pieces = [layerwise.statistics(model, piece) for piece in images.split([1, 1, 2])]
    torch.testing.assert_close(whole["0"], sum(piece["0"] for piece in pieces), atol=1e-10, rtol=0)
    plain = Layerwise(layerwise.rules, center=False).statistics(model, images)
    assert whole["2"].to_dense().equal(plain["2"].to_dense())
    assert not whole["0"].allclose(plain["0"].to_dense())


@pytest.mark.parametrize("center", [True, False])
def test_an_own_recipe_gets_the_scores_and_the_warning(center, data, tmp_path):
    images = 0.3 + data.train.unseeded_batch(range(280))[0] / 2
    layerwise = Layerwise({"0": KrotovRule(), "2": KrotovRule()}, center=center)
    rule = anyrank.LocalRule(statistics=layerwise.statistics, change=layerwise.change)
    own_probe = anyrank.Probe(embed=lambda model, batch, keys: keys > 0, score=lambda train, _: {"fitted": len(train)})
    recipe = anyrank.Recipe(
        model=two_convolutions(),
        train=(images[:240], torch.zeros(240)),
        val=(images[240:], torch.zeros(40)),
        phases=[anyrank.Phase(name="hebbian", rule=rule, lr=0.04)],
        probe=own_probe if center else None,
    )
    run = anyrank.train(recipe, out=tmp_path, batch_size=8, epochs=1, wandb="disabled", threads=1)
    row = run.history[-1]
    assert row.get("val/fitted") == (240 if center else None)
    assert (row["val/winning_2"] > 0.25) == center
    assert ["has collapsed" in str(warning) for warning in run.summary["warnings"]] == [True] * (not center)


@pytest.mark.parametrize(("rule", "is_corrected"), [(KrotovRule(), True), (OjaRule(), False)])
def test_a_released_run_is_told_that_its_rule_has_changed(rule, is_corrected):
    layerwise = Layerwise({"0": rule})
    phase = anyrank.Phase(
        name="hebbian", rule=anyrank.LocalRule(statistics=layerwise.statistics, change=layerwise.change)
    )
    recipe = anyrank.Recipe(model=two_convolutions(), train=(torch.rand(4, 1, 13, 13), torch.zeros(4)), phases=[phase])
    progress = {"step": 4, "phase_start": 0, "best_epoch": None}
    checkpoint = {"format_version": 1, "run": {"options": {}, "data": "as stored"}, "progress": progress}
    options = Options(model="own.py:recipe")
    notes = migrate_checkpoint(
        checkpoint, adapt_recipe(recipe, options), options, {"phases": ["hebbian"]}, steps_per_epoch=1, has_init=False
    )
    assert ["Layerwise now centers" in note for note in notes] == [True] * is_corrected
    assert checkpoint["run"]["data"] == "as stored"
