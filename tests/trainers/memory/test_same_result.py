"""Whichever rank runs out of memory, and wherever it does, the run ends as an undisturbed one."""

import json
import weakref
import zlib
from functools import partial

import coupled_losses
import own_recipes
import pytest
import research_recipes
import stateful_recipes
import torch
from jobs import largest_gap, rows, spawn, summary, weights
from running_out import Fault, running_out, seeded_faults
from toys import rank

import anyrank

OPTIONS = {"precision": "fp64", "epochs": 3, "log_every": 1, "log_with": ["none"], "threads": 1, "guards": False}
STEPS = 5  # Every recipe takes more, and validates afterwards.


RECIPES = {recipe.__name__: (recipe, {"batch_size": 4}) for recipe in [*own_recipes.SOUND, *stateful_recipes.ALL]}
RECIPES |= {recipe.__name__: (recipe, options) for recipe, options in research_recipes.RECIPES.items()}
for case in (*coupled_losses.PLAIN, *coupled_losses.GLOBAL, *coupled_losses.LATE, *coupled_losses.NOISY):
    RECIPES[case.__name__] = (partial(coupled_losses.recipe_of, case), {"batch_size": coupled_losses.BATCH_SIZE})
RECIPES["shards"] = (own_recipes.coupled_with_dropout_and_batch_norm, {"batch_size": 8, "shards": 4})
RECIPES["accumulating"] = (own_recipes.augmented, {"batch_size": 8, "accumulate": 2})

QUICK = [
    *("padded_transformer", "coupled_with_dropout_and_batch_norm", "gan_with_noise", "gan_with_batch_norm"),
    *("momentum_encoder", "rare_mean", "stream", "shards", "accumulating"),
]
OTHERS = [name for name in RECIPES if name not in QUICK]


def train_each(root, names, processes, *, is_disturbed):
    for name in names:
        recipe, options = RECIPES[name]
        faults = seeded_faults(zlib.crc32(f"{name} {processes}".encode()), processes, STEPS) if is_disturbed else []
        with running_out(faults) as planter:
            anyrank.train(recipe, out=root / name, **OPTIONS | options)
        (root / name / f"raised-{rank()}.json").write_text(json.dumps([fault.place for fault in planter.raised]))


def raised_in(run):
    return sorted(place for file in run.glob("raised-*.json") for place in json.loads(file.read_text()))


def scores_in(run):
    scores = [{name: value for name, value in row.items() if name.startswith(("train/", "val/"))} for row in rows(run)]
    return [{name: value for name, value in row.items() if name != "train/rows"} for row in scores]


def suite_of(part, processes):
    """The slow suite runs each recipe once."""
    return pytest.mark.slow if processes == 1 + part % 2 else pytest.mark.long


@pytest.mark.parametrize(
    ("names", "processes"),
    [
        pytest.param(QUICK, 2, id="quick-2"),
        pytest.param(QUICK, 1, id="quick-1"),
        pytest.param(QUICK, 3, id="quick-3", marks=pytest.mark.slow),
        *(
            pytest.param(OTHERS[part::4], processes, id=f"part-{part}-{processes}", marks=suite_of(part, processes))
            for part in range(4)
            for processes in (1, 2, 3)
        ),
    ],
)
def test_a_run_that_runs_out_of_memory_ends_as_an_undisturbed_one(names, processes, tmp_path):
    for folder in ("calm", "disturbed"):
        work = partial(train_each, is_disturbed=folder == "disturbed")
        spawn(work, tmp_path / folder, names, processes, processes=processes).wait(seconds=280)
    for name in names:
        calm, disturbed = tmp_path / "calm" / name, tmp_path / "disturbed" / name
        assert (summary(disturbed)["processes"], summary(disturbed)["status"]) == (processes, "done"), name
        expected = ["backward", "forward", "optimizer", *["validation"] * bool(summary(calm)["val"])]
        assert raised_in(disturbed) == expected, name
        assert largest_gap(weights(calm), weights(disturbed)) < 1e-9, name
        assert scores_in(disturbed) == [pytest.approx(row, abs=1e-9, nan_ok=True) for row in scores_in(calm)], name
        findings = [{finding["id"] for finding in summary(run)["findings"]} for run in (calm, disturbed)]
        assert findings[1] == findings[0] | {"out-of-memory"}, name


def train_stateful(root):
    """The faults come late in a forward pass, and after the last search of the recipe."""
    for recipe in stateful_recipes.ALL:
        for folder, faults in (("calm", []), ("disturbed", [Fault("forward", 5, 0, 0.95), Fault("backward", 6)])):
            with running_out(faults) as planter:
                anyrank.train(recipe, out=root / folder / recipe.__name__, batch_size=4, **OPTIONS)
            assert planter.raised == faults


def test_a_retry_puts_back_whatever_the_forward_pass_has_changed(tmp_path):
    spawn(train_stateful, tmp_path).wait()
    for recipe in stateful_recipes.ALL:
        calm, disturbed = (weights(tmp_path / folder / recipe.__name__) for folder in ("calm", "disturbed"))
        assert largest_gap(calm, disturbed) < 1e-9, recipe.__name__


def test_being_ready_for_a_retry_keeps_no_old_activation_alive(tmp_path):
    def recipe():
        built = stateful_recipes.kept_activations()
        first, second = built.model[1:3]
        second.register_forward_pre_hook(lambda *_: note(first))
        return built

    def note(layer):
        if layer.training:
            vars(torch).setdefault("kept", []).append(weakref.ref(layer.attention))
            vars(torch).setdefault("alive", []).append(sum(each() is not None for each in torch.kept))

    anyrank.train(recipe, out=tmp_path, batch_size=4, **OPTIONS | {"epochs": 1})
    del torch.kept
    assert vars(torch).pop("alive")[-2:] == [1, 1]
