"""Everyday research code equals a plain loop, on any number of processes, with accumulation and through a resume."""

import pytest
import research_recipes as recipes
import torch
from jobs import largest_gap, spawn, weights
from research_recipes import RECIPES, WITH_BATCH_NORM
from torchmetrics.functional.classification import binary_auroc, multiclass_auroc, multiclass_f1_score

import anyrank
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.checkpoint.serialization import read_checkpoint

EXACT = {"precision": "fp64", "epochs": recipes.EPOCHS, "log_every": 1, "wandb": "disabled", "threads": 1}
PAUSE = 5  # This is in the middle of the second epoch.
WITH_PLAIN_LOOP = [recipe for recipe in RECIPES if hasattr(recipes, f"plain_{recipe.__name__}")]


def train_all(root, changes):
    for recipe, options in RECIPES.items():
        if recipe in WITH_BATCH_NORM:
            options = options | {"accumulate": 1}
        anyrank.train(recipe, out=root / recipe.__name__, **EXACT | changes | options)


def launch(*jobs):
    for job in [spawn(train_all, root, changes, processes=processes) for root, processes, changes in jobs]:
        job.wait()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each recipe runs whole on 1 process. It also starts on 3 with accumulation, and ends on 1 without."""
    root = tmp_path_factory.mktemp("research")
    launch((root / "whole", 1, {}), (root / "moved", 3, {"max_steps": PAUSE, "accumulate": 2}))
    for recipe in RECIPES:
        summary = anyrank.load(root / "moved" / recipe.__name__).summary
        assert (summary["processes"], summary["status"], summary["warnings"]) == (
            3,
            "paused",
            expected_warnings(recipe),
        )
    launch((root / "moved", 1, {"resume": True, "accumulate": 1}))
    return root


def expected_warnings(recipe):
    is_folded = "fold" in RECIPES[recipe]
    return ["--fold validates on a part of `train`, so the recipe's own `val` is not used."] * is_folded


@pytest.fixture
def whole(root):
    return lambda recipe: anyrank.load(root / "whole" / recipe.__name__)


def built(recipe):
    with seeded_for_building(seed=0):
        return recipe()


def assert_same(run, reference):
    assert run.summary["status"] == "done"
    assert largest_gap(run.weights, reference.weights) < 1e-9
    assert largest_gap(run.best_weights, reference.best_weights) < 1e-9
    for row, expected in zip(run.history, reference.history, strict=True):
        assert scores_in(row) == pytest.approx(scores_in(expected), abs=1e-9, rel=0)


def scores_in(row):
    return {name: value for name, value in row.items() if name.startswith(("train/", "val/", "lr", "step", "epoch"))}


@pytest.mark.parametrize("recipe", RECIPES)
def test_is_the_same_when_moved_from_three_processes_to_one(recipe, root, whole):
    assert_same(anyrank.load(root / "moved" / recipe.__name__), whole(recipe))
    assert whole(recipe).summary["warnings"] == expected_warnings(recipe)


@pytest.mark.long
@pytest.mark.parametrize(("first", "second", "accumulate"), [(2, 3, 1), (1, 2, 3)])
def test_is_the_same_on_other_numbers_of_processes(first, second, accumulate, whole, tmp_path):
    launch((tmp_path, first, {"max_steps": 3, "accumulate": accumulate}))
    launch((tmp_path, second, {"resume": True, "accumulate": accumulate}))
    for recipe in RECIPES:
        run = anyrank.load(tmp_path / recipe.__name__)
        assert (run.summary["processes"], run.summary["warnings"]) == (second, expected_warnings(recipe))
        assert_same(run, whole(recipe))


@pytest.mark.parametrize("recipe", WITH_PLAIN_LOOP)
def test_equals_a_plain_loop(recipe, whole):
    expected = getattr(recipes, f"plain_{recipe.__name__}")(built(recipe))
    assert largest_gap(whole(recipe).weights, expected) < 1e-12
    assert largest_gap(built(recipe).model.state_dict(), expected) > 1e-3


def test_the_counters_count_what_is_complete(whole):
    rows = [row for row in whole(recipes.ramps).history if "val/step" in row]
    counters = [(row["val/step"], row["val/epoch"], row["val/total_steps"]) for row in rows]
    assert counters == [(3, 1, 9), (6, 2, 9), (9, 3, 9)]


def test_a_mean_is_validated_over_the_whole_split(whole):
    run = whole(recipes.token_losses)
    batch = recipes.pad(built(recipes.token_losses).val)
    is_right = run.model(batch["inputs"]).argmax(2) == batch["labels"]
    assert run.history[-1]["val/accuracy"] == pytest.approx(int(is_right.sum()) / int((batch["labels"] != -100).sum()))
    assert run.history[-1]["val/loss"] == pytest.approx(recipes.plain_token_loss(run.model, batch).item(), abs=1e-12)


def test_each_update_logs_its_own_terms_and_rate_in_the_steps_that_it_takes(whole, tmp_path):
    history = whole(recipes.gan).history
    assert ["train/g_loss" in row for row in history] == [True, False] * 4 + [True]
    assert {"train/d_loss", "train/d_gp", "val/d_gp", "val/g_loss"} < history[-1].keys()
    assert [row["lr/g"] for row in history[::2]] == pytest.approx([0.01, 0.0082, 0.0064, 0.0046, 0.0028])

    by_epoch = anyrank.train(recipes.gan, out=tmp_path, **EXACT | {"log_every": 99}).history
    assert by_epoch[1]["train/g_loss"] == pytest.approx(history[4]["train/g_loss"])


def test_callbacks_log_and_stop(whole):
    row = whole(recipes.byol).history[-1]
    assert (row["train/calls"], row["val/validations"]) == (9, 3)

    stopped = whole(recipes.stopped_by_a_callback)
    assert [row["step"] for row in stopped.history if "val/loss" in row] == [5, 7]
    assert anyrank.train(recipes.stopped_by_a_callback, out=stopped.folder, resume=True).summary["steps"] == 7


def test_the_moving_average_equals_a_plain_loops_and_is_what_is_validated(root, whole):
    recipe = built(recipes.averaged)
    average = {name: value.double().clone() for name, value in recipe.model.state_dict().items()}

    def update(step):
        for name, value in recipe.model.state_dict().items():
            average[name] = 0.8 * average[name] + 0.2 * value if value.is_floating_point() else value

    last = recipes.plain_loop(recipe, after_step=update)
    assert largest_gap(whole(recipes.averaged).weights, last) < 1e-12
    assert largest_gap(weights(root / "moved/averaged", "ema"), average) < 1e-12

    recipe.model.load_state_dict(average)
    expected_loss = recipes.cross_entropy(recipe.model.eval(), recipe.val.tensors).item()
    assert whole(recipes.averaged).history[-1]["val/loss"] == pytest.approx(expected_loss, abs=1e-12)


def test_val_every_validates_by_the_step_and_at_the_end_and_lowers_the_rate_on_a_plateau(whole):
    history = whole(recipes.plateau).history
    assert [row["step"] for row in history if "val/loss" in row] == [2, 4, 6, 8, 9]
    assert [row["step"] for row in history] == list(range(1, 10))
    assert history[-1]["lr"] < history[PAUSE]["lr"] < history[0]["lr"]


def test_metric_objects_score_the_whole_split(whole):
    run = whole(recipes.metric_objects)
    inputs, labels = built(recipes.metric_objects).val.tensors
    assert run.history[-1]["val/auroc"] == pytest.approx(multiclass_auroc(run.model(inputs), labels, 3).item())
    assert run.history[-1]["val/f1"] == pytest.approx(multiclass_f1_score(run.model(inputs), labels, 3).item())

    run = whole(recipes.metric_objects_in_a_function)
    inputs, labels = built(recipes.metric_objects_in_a_function).val.tensors
    assert run.history[-1]["val/auroc"] == pytest.approx(binary_auroc(3 * run.model(inputs)[:, 0], labels == 0).item())


def test_with_an_adapter_only_what_trains_is_saved_and_another_base_is_refused(whole):
    run = whole(recipes.lora)
    checkpoint = read_checkpoint(max((run.folder / "checkpoints").iterdir()))
    for saved in (run.weights, run.best_weights, checkpoint["model"], checkpoint["best"]):
        assert saved.keys() == {"lora_a.weight", "lora_b.weight"}
    assert largest_gap(run.model.state_dict(), recipes.plain_loop(built(recipes.lora))) < 1e-12

    def with_another_base():
        torch.manual_seed(1)
        return recipes.lora()

    with pytest.raises(anyrank.UsageError, match=r"frozen weight base\.0\.weight is not the one"):
        _ = anyrank.load(run.folder, with_another_base).model
