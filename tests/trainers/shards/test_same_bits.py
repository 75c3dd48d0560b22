"""With --shards, a run has the same bits on any number of processes, and through a stop."""

import hashlib

import awkward_recipes
import own_recipes
import pytest
import research_recipes
import shard_recipes as recipes
import torch
from jobs import largest_gap, rows, spawn, summary, train, weights
from same_bits import assert_one_hash_after_200_steps, assert_same_bits, train_killed_and_moved
from toys import SMALL_ZOO, small

import anyrank
from anyrank.trainers.batching.rng import seeded_for_building

COMMON = {"shards": 5, "epochs": 3, "batch_size": 10, "log_every": 1, "wandb": "disabled"}
# Each case has a name, a recipe and options.
QUICK = [
    *((recipe.__name__, recipe, {}) for recipe in recipes.SOUND),
    ("bf16", recipes.everything, {"precision": "bf16", "shards": 4, "clip": 0.1, "ema": 0.9}),
    ("one shard for each of 3", recipes.whole_batch_losses, {"shards": 3}),
    ("gan", research_recipes.gan_with_batch_norm, {"precision": "fp64", "shards": 3, "batch_size": 6}),
    ("rule", awkward_recipes.statistics_that_only_some_ranks_have, {}),
    ("sparse", own_recipes.sparse_gradients, {"batch_size": 4}),
]
RESEARCH = {"precision": "fp64", "shards": 3, "batch_size": 6}
EVERY_KIND = [
    *((f"research {r.__name__}", r, RESEARCH | options) for r, options in research_recipes.RECIPES.items()),
    *((f"own {recipe.__name__}", recipe, {"shards": 3, "batch_size": 6}) for recipe in own_recipes.SOUND),
    *((f"awkward {recipe.__name__}", recipe, {}) for recipe in (*awkward_recipes.SOUND, awkward_recipes.max_norm)),
    *((recipe.__name__, recipe, {}) for recipe in (awkward_recipes.late_codebook, awkward_recipes.rare_mask)),
    ("branch", awkward_recipes.late_batch_term, {}),
    ("early stopping", recipes.everything, {"patience": 1, "epochs": 30, "lr": 0.1, "recompute": True}),
]


def train_all(root, cases, changes):
    for name, recipe, options in cases:
        anyrank.train(recipe, out=root / name, **COMMON | options | changes)


def train_whole_and_moved(root, cases):
    """Each case runs whole on 1 process. It also starts on 3, and ends on 2."""
    whole = spawn(train_all, root / "whole", cases, {"threads": 2})
    spawn(train_all, root / "moved", cases, {"max_steps": 4}, processes=3).wait(seconds=500)
    assert {summary(root / "moved" / name)["processes"] for name, _, _ in cases} == {3}
    spawn(train_all, root / "moved", cases, {"resume": True}, processes=2).wait(seconds=500)
    assert {summary(root / "moved" / name)["processes"] for name, _, _ in cases} == {2}
    whole.wait(seconds=500)
    return root


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return train_whole_and_moved(tmp_path_factory.mktemp("quick"), QUICK)


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    return train_whole_and_moved(tmp_path_factory.mktemp("kinds"), EVERY_KIND)


def faults_of(out):
    return [warning for warning in summary(out)["warnings"] if "processes" in warning or "rank" in warning]


@pytest.mark.parametrize("name", [name for name, _, _ in QUICK])
def test_has_the_same_bits_when_moved_between_numbers_of_processes(name, quick):
    assert_same_bits(quick / "moved" / name, quick / "whole" / name)
    assert faults_of(quick / "moved" / name) == faults_of(quick / "whole" / name) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, _, _ in EVERY_KIND])
def test_so_has_every_kind_of_recipe(name, every_kind):
    assert_same_bits(every_kind / "moved" / name, every_kind / "whole" / name)
    assert faults_of(every_kind / "moved" / name) == faults_of(every_kind / "whole" / name) == []


def test_the_hash_is_that_of_the_saved_weights_and_each_epoch_has_its_own(quick):
    out = quick / "whole/everything"
    contents = b"".join(tensor.numpy().tobytes() for _, tensor in sorted(weights(out).items()))
    hashes = [row["weights_sha256"] for row in rows(out) if "val/loss" in row]
    assert hashes[-1] == summary(out)["weights_sha256"] == hashlib.sha256(contents).hexdigest()
    assert len(set(hashes)) == 3


def test_equals_a_plain_loop_over_the_shards_that_averages_the_buffers(tmp_path):
    run = anyrank.train(recipes.like_ddp, out=tmp_path, **COMMON | {"shards": 4, "precision": "fp64"})

    with seeded_for_building(seed=0):
        recipe = recipes.like_ddp()
    model = recipe.model.double()
    optimizer = recipe.optimizer(model.parameters())
    batch_norm = model[1]
    for inputs, labels in list(recipe.train) * 3:
        sizes = [2, 3, 2, 3] if len(inputs) == 10 else [3]
        before = {name: buffer.clone() for name, buffer in batch_norm.named_buffers()}
        averages = {"running_mean": 0, "running_var": 0}
        for shard in zip(inputs.double().split(sizes), labels.split(sizes), strict=True):
            share = len(shard[0]) / len(inputs)
            batch_norm.load_state_dict(before, strict=False)
            (recipe.loss(model, shard) * share).backward()
            averages = {name: value + share * getattr(batch_norm, name) for name, value in averages.items()}
        batch_norm.load_state_dict(averages | {"num_batches_tracked": before["num_batches_tracked"] + 1}, strict=False)
        optimizer.step()
        optimizer.zero_grad()
    assert largest_gap(run.weights, model.state_dict()) < 1e-12


@pytest.mark.parametrize("recipe", [recipes.whole_batch_losses, recipes.mean_over_some_samples])
def test_a_loss_over_the_whole_batch_is_the_same_as_without_shards(recipe, tmp_path):
    exact = COMMON | {"precision": "fp64"}
    sharded = anyrank.train(recipe, out=tmp_path / "sharded", **exact)
    plain = anyrank.train(recipe, out=tmp_path / "plain", **exact | {"shards": None})
    assert largest_gap(sharded.weights, plain.weights) < 1e-9
    assert sharded.summary["val"] == pytest.approx(plain.summary["val"], abs=1e-9)
    assert "weights_sha256" not in plain.summary


def test_each_shard_and_step_has_its_own_noise_in_every_generator(tmp_path):
    draws = []

    def loss(model, batch):
        draws.append((torch.rand(()).item(), recipes.np.random.rand(), recipes.random.random()))
        return recipes.cross_entropy(model, batch)

    recipe = recipes.make(loss=loss, val=None)
    anyrank.train(recipe, out=tmp_path, calibrate=False, rehearse=False, val_fraction=0, **COMMON)
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3 * (5 + 5 + 1)] * 3

    # Stored runs depend on the seeds. These are the first and the last draws of Python's generator.
    assert (draws[0][2], draws[-1][2]) == (0.3467965441192512, 0.36342993755811226)


def test_a_zoo_model_has_one_hash_when_killed_and_with_workers(tmp_path):
    flags = [*small("hebbian"), "--shards", 3, "--batch-size", 7, "--epochs", 9]
    train(tmp_path / "whole", *flags, "--max-steps", 15, "--workers", 1)
    train_killed_and_moved(tmp_path / "moved", flags, steps=15)
    assert_same_bits(tmp_path / "moved", tmp_path / "whole")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", [*SMALL_ZOO, "everything"])
def test_200_steps_give_one_hash(model, precision, tmp_path):
    flags = small(model) if model in SMALL_ZOO else ["--model", f"{recipes.__file__}:everything"]
    assert_one_hash_after_200_steps(tmp_path, [*flags, "--precision", precision])
