"""Users' own recipes: the same on any number of processes, through a stop, and as in a plain loop."""

import own_recipes
import pytest
import torch
from jobs import largest_gap, spawn
from own_recipes import SOUND

import anyrank
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.batching.sampler import GlobalBatchSampler

EXACT = {"precision": "fp64", "epochs": 3, "batch_size": 4, "log_every": 1, "wandb": "disabled", "threads": 1}
ACCUMULATED = [own_recipes.coupled, own_recipes.coupled_with_dropout_and_batch_norm, own_recipes.padded_transformer]


def train_all(root):
    for recipe in SOUND:
        assert anyrank.train(recipe, out=root / recipe.__name__, **EXACT).summary["status"] == "done"
    for recipe in ACCUMULATED:
        anyrank.train(recipe, out=root / f"{recipe.__name__}-accumulated", accumulate=2, **EXACT)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    for processes in (1, 3):
        spawn(train_all, root / str(processes), processes=processes).wait()

    def load(name, processes=1):
        run = anyrank.load(root / str(processes) / getattr(name, "__name__", name))
        assert run.summary["processes"] == processes
        return run

    return load


def assert_same(run, reference):
    assert largest_gap(run.weights, reference.weights) < 1e-9
    for row, expected in zip(run.history, reference.history, strict=True):
        scores = {name: value for name, value in expected.items() if name.startswith(("train/", "val/", "lr"))}
        assert {name: row[name] for name in scores} == pytest.approx(scores, abs=1e-9, rel=0)


@pytest.mark.parametrize("name", [*(r.__name__ for r in SOUND), *(f"{r.__name__}-accumulated" for r in ACCUMULATED)])
def test_is_the_same_on_three_processes_without_a_warning(name, runs):
    assert_same(runs(name, 3), runs(name))
    assert runs(name, 3).summary["warnings"] == runs(name).summary["warnings"] == []


@pytest.mark.parametrize("recipe", SOUND)
def test_resumes_exactly(recipe, runs, tmp_path):
    early = anyrank.train(recipe, out=tmp_path, max_steps=5, **EXACT)
    resumed = anyrank.train(recipe, out=tmp_path, resume=True)
    assert largest_gap(resumed.weights, runs(recipe).weights) == 0 < largest_gap(resumed.weights, early.weights)
    assert largest_gap(resumed.model.state_dict(), anyrank.load(tmp_path).model.state_dict()) == 0


def plain_loop(make, loss, optimise):
    """Three epochs over the same batches, with nothing of the trainer."""
    with seeded_for_building(seed=0):
        recipe = make()
    model, (inputs, labels) = recipe.model.double(), recipe.train.tensors
    optimizer, after_step, after_epoch = optimise(recipe)
    sampler = GlobalBatchSampler(10, 4, seed=0, training=True)
    for epoch in range(3):
        sampler.seek(epoch)
        for spec in sampler:
            optimizer.zero_grad()
            loss(model, (inputs[spec.indices].double(), labels[spec.indices])).backward()
            optimizer.step()
            after_step()
        after_epoch()
    return model.state_dict()


@pytest.mark.parametrize("name", ["coupled", "coupled-accumulated"])
def test_a_coupled_loss_equals_the_whole_batchs(name, runs):
    expected = plain_loop(
        own_recipes.coupled,
        lambda model, batch: own_recipes.contrast(model, own_recipes.views(model, batch))["loss"],
        lambda recipe: (torch.optim.SGD(recipe.model.parameters()), tuple, tuple),
    )
    assert largest_gap(runs(name, 3).weights, expected) < 1e-13
    assert abs(expected["temperature"] - 2) > 1e-6


def test_own_optimizers_and_schedules_equal_a_plain_loop(runs):
    def by_epoch(recipe):
        optimizer = recipe.optimizer(recipe.model)
        return optimizer, tuple, recipe.schedule(optimizer, 3).step

    def by_step(recipe):
        return recipe.optimizer, recipe.schedule(recipe.optimizer, 9).step, tuple

    for make, optimise in ((own_recipes.own_optimizer, by_epoch), (own_recipes.one_cycle, by_step)):
        assert largest_gap(runs(make, 3).weights, plain_loop(make, own_recipes.mean_loss, optimise)) < 1e-9


def test_lr_rescales_an_own_optimizer_and_warm_up_leaves_its_schedule_alone(tmp_path):
    run = anyrank.train(own_recipes.own_optimizer, out=tmp_path, lr=0.8, warmup=4, **EXACT)
    assert [row["lr"] for row in run.history] == pytest.approx([0.2, 0.4, 0.6, 0.4, 0.4, 0.4, 0.2, 0.2, 0.2])


def test_the_first_pass_of_an_accumulated_coupled_loss_does_not_count_in_batch_norm(runs):
    tracked = runs("coupled_with_dropout_and_batch_norm-accumulated").weights["1.num_batches_tracked"]
    assert tracked == 3 * (2 + 2 + 1) * 2  # epochs, parts and views


def test_a_phase_trains_only_its_parameters(tmp_path):
    after_rule, after_head, after_all = (
        anyrank.train(own_recipes.phases, out=tmp_path, resume=True, max_steps=steps, **EXACT) for steps in (3, 12, 15)
    )
    assert torch.equal(after_head.weights["0.weight"], after_rule.weights["0.weight"])
    assert not torch.equal(after_head.weights["2.weight"], after_rule.weights["2.weight"])
    assert not torch.equal(after_all.weights["0.weight"], after_head.weights["0.weight"])
    assert all(parameter.requires_grad for parameter in after_head.model.parameters())


def test_terms_metrics_and_wrappers_come_out_as_expected(runs):
    row = runs("several_methods_and_terms", 3).history[-1]
    assert row["val/loss"] == pytest.approx(row["val/error"] + row["val/kl"])
    assert row["train/constant"] == pytest.approx(2)
    assert runs("nested_batches", 3).summary["val"].keys() == {"loss", "accuracy"}
    assert "0.weight" in runs("wrapped", 3).weights


def test_spiking_nets_fire_start_each_batch_at_rest_and_can_be_called_afterwards(runs):
    run = runs("spiking", 3)
    assert 0.05 < run.history[0]["train/rate"] < 0.95
    assert_same(runs("spiking_without_reset"), run)
    assert run.model(torch.ones(2, 4, dtype=torch.float64))[0].shape == (2, 3)
