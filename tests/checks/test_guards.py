"""A run is the same on any number of processes, or it says that it is not. It never hangs."""

import json
import math
from html import unescape

import awkward_recipes as recipes
import pytest
import torch
import torchvision
from awkward_recipes import line_of
from jobs import ANYRANK, command, largest_gap, spawn, start_training, summary

import anyrank
from anyrank.checks.hooks import guards
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.batching.sampler import GlobalBatchSampler

EXACT = {"precision": "fp64", "epochs": 2, "batch_size": 8, "lr": 0.01, "log_every": 2, "wandb": "disabled"}
COUPLED = [recipes.late_codebook, recipes.max_norm, recipes.rare_mask, recipes.late_batch_term]
COUPLED += [recipes.all_reduce_in_a_branch]


@pytest.fixture
def at_every_step(monkeypatch):
    """How often the guards run depends on the clock. This gives them all the time that they need."""
    monkeypatch.setattr(guards, "BUDGET_SECONDS_PER_DOUBLING", math.inf)


def train_each(root, functions):
    guards.BUDGET_SECONDS_PER_DOUBLING = math.inf
    for function in functions:
        anyrank.train(function, out=root / function.__name__, threads=1, **EXACT)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("awkward")
    for processes in (1, 3):
        spawn(
            train_each, root / str(processes), [*recipes.SOUND, *COUPLED, recipes.own_generator], processes=processes
        ).wait()

    def load(function, processes):
        run = anyrank.load(root / str(processes) / function.__name__)
        assert (run.summary["processes"], run.summary["steps"]) == (processes, 8)
        return run

    return load


def scores(row):
    return {name: value for name, value in row.items() if name.startswith(("train/", "val/"))}


@pytest.mark.parametrize("function", recipes.SOUND + COUPLED)
def test_awkward_code_is_the_same_on_three_processes_without_a_warning(function, runs):
    alone = runs(function, 1)
    together = runs(function, 3)
    assert alone.summary["warnings"] == together.summary["warnings"] == []
    assert largest_gap(alone.weights, together.weights) < 1e-9
    for row, expected in zip(together.history, alone.history, strict=True):
        assert scores(row) == pytest.approx(scores(expected), abs=1e-9, rel=0)


def test_a_term_that_only_some_batches_have_counts_as_zero_in_the_others(runs):
    run = runs(recipes.names_that_only_some_ranks_have, 3)
    for row in run.history:
        assert sum(row.get(f"train/class{label}", 0) for label in range(3)) == pytest.approx(row["train/loss"])
    assert [11 * run.history[-1][f"val/count{label}"] for label in range(3)] == pytest.approx([5, 4, 2])


def test_complex_weights_equal_a_plain_loop(runs):
    with seeded_for_building(0):
        recipe = recipes.complex_weights()
    model = recipe.model.double()
    model[1].mix.data = model[1].mix.data.to(torch.complex128)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sampler = GlobalBatchSampler(recipes.SAMPLES, 8, seed=0, training=True)
    for epoch in range(2):
        sampler.seek(epoch)
        for spec in sampler:
            inputs, labels = (tensor[spec.indices] for tensor in recipe.train)
            optimizer.zero_grad()
            recipes.per_sample(model, (inputs.double(), labels)).mean().backward()
            optimizer.step()
    run = runs(recipes.complex_weights, 3)
    assert run.model[1].mix.dtype == torch.complex128
    assert largest_gap(run.weights, model.state_dict()) < 1e-12


def test_a_datasets_own_generator_is_named_and_the_run_still_resumes(runs):
    run = runs(recipes.own_generator, 3)
    (warning,) = run.summary["warnings"]
    assert "through Transformed.transform.rng" in warning
    assert anyrank.train(recipes.own_generator, out=run.folder, resume=True, epochs=3).summary["steps"] == 12


@pytest.mark.parametrize(
    "function", [recipes.late_codebook, recipes.harmless_cache, recipes.python_state, recipes.own_generator]
)
def test_the_guards_leave_no_trace_in_the_run(function, at_every_step, tmp_path):
    guarded = anyrank.train(function, out=tmp_path / "guarded", accumulate=2, **EXACT)
    unguarded = anyrank.train(function, out=tmp_path / "unguarded", accumulate=2, guards=False, **EXACT)
    assert guarded.summary["guard_seconds"] > 0
    assert not any("first seen" in warning for warning in unguarded.summary["warnings"])
    torch.testing.assert_close(guarded.weights, unguarded.weights, rtol=0, atol=0, equal_nan=True)


def test_strict_stops_with_a_checkpoint_and_the_finding_goes_everywhere(tmp_path, capsys):
    with pytest.raises(anyrank.RunError, match="--strict stopped the run after step 0, with a checkpoint"):
        anyrank.train(recipes.own_generator, out=tmp_path, strict=True, **EXACT | {"wandb": "offline"})
    (warning,) = summary(tmp_path)["warnings"]
    assert summary(tmp_path)["status"] == "failed"
    assert capsys.readouterr().err.count(warning) == 1
    assert warning in unescape((tmp_path / "report.html").read_text())
    (wandb_file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(["unrepeatable-data"]).encode() in wandb_file.read_bytes()
    assert b"awkward_recipes.py" not in wandb_file.read_bytes()

    resumed = anyrank.train(recipes.own_generator, out=tmp_path, resume=True, strict=False, wandb="disabled")
    assert (resumed.summary["status"], resumed.summary["warnings"]) == ("done", [warning])


@pytest.mark.slow
def test_with_its_real_time_budget_the_command_finds_a_late_fault(tmp_path):
    flags = [
        "--model",
        f"{recipes.__file__}:callback_on_one_rank",
        "--batch-size",
        8,
        "--wandb",
        "disabled",
        "--strict",
    ]
    output = command(*ANYRANK, "train", *flags, "--processes", 2, "--out", tmp_path).wait(1).output
    assert "0.weight differs between the ranks" in output
    assert 6 <= summary(tmp_path)["steps"] < 40


def start(function, out, *flags, processes=2):
    model = f"{recipes.__file__}:{function.__name__}"
    return start_training(out, "--model", model, "--batch-size", 8, *flags, processes=processes)


def test_the_ranks_are_compared_before_a_checkpoint_even_when_the_guards_have_no_time_left(tmp_path):
    job = spawn(train_without_time_for_guards, tmp_path, processes=2).wait()
    assert job.output.count("0.weight differs between the ranks after step 7") == 1
    assert "to 7 may have been affected. All ranks now have rank 0's values" in job.output


def train_without_time_for_guards(out):
    guards.BUDGET_SHARE = 0
    anyrank.train(recipes.callback_on_one_rank, out=out, checkpoint_every=7, threads=1, **EXACT | {"epochs": 3})


@pytest.mark.parametrize(
    ("function", "collective"),
    [
        (recipes.batch_norm_in_a_branch, "the layer norm (BatchNorm1d)"),
        (recipes.another_batch_norm_in_each_branch, "the layer other_norm (BatchNorm1d)"),
        (recipes.batch_norm_that_only_some_ranks_use, "the backward pass of the layer norm (BatchNorm1d)"),
    ],
)
def test_a_collective_that_only_some_ranks_reach_ends_the_job_in_seconds(function, collective, tmp_path):
    output = start(function, tmp_path).wait(1, seconds=40).output  # --timeout is 900 s.
    assert output.count("The ranks have taken different branches") == 1
    assert f"reached {collective}, at tests/{line_of(function.__name__)}" in output


def vision_recipe(name):
    if name == "resnet":
        model = torchvision.models.resnet18(num_classes=3)
    else:
        model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, dropout=0.1, num_classes=3)

    def loss(model, batch):
        logits = model(batch[0])
        return {"loss": torch.nn.functional.cross_entropy(logits, batch[1]), "accuracy": logits.argmax(1) == batch[1]}

    data = torch.rand(24, 3, 32, 32), torch.arange(24) % 3
    return anyrank.Recipe(model=model, train=data, val=data, loss=loss)


def train_vision_models(root, zoo):
    guards.BUDGET_SECONDS_PER_DOUBLING = math.inf
    for precision in ("fp32", "bf16"):
        common = {"precision": precision, "strict": True, "threads": 1, "wandb": "disabled"}
        for name in ("resnet", "vit"):
            with seeded_for_building(0):
                recipe = vision_recipe(name)
            anyrank.train(recipe, out=root / f"{name}-{precision}", epochs=3, batch_size=12, **common)
        for model in zoo:
            anyrank.train(model, out=root / f"{model}-{precision}", max_steps=20, **common)


@pytest.mark.long
def test_there_is_no_false_alarm_on_the_zoo_resnet_or_vit_in_fp32_or_bf16(tmp_path):
    spawn(train_vision_models, tmp_path, ["uvae", "snn", "hebbian", "barlow"], processes=2).wait(seconds=560)
    summaries = [summary(folder) for folder in tmp_path.iterdir()]
    assert [(each["processes"], each["warnings"]) for each in summaries] == [(2, [])] * 12
