"""The loop against plain PyTorch, and what it leaves in the run's folder."""

import json
from dataclasses import replace

import pytest
import torch
import yaml
from jobs import largest_gap, rows, start_training, summary, train, weights
from safetensors import safe_open
from torch import nn
from torch.overrides import TorchFunctionMode
from toys import SMALL_ZOO, TOY, small, toy, toy_loss, toy_recipe, zoo_with_quick

from anyrank.arguments import parse_training
from anyrank.recipes import build_recipe
from anyrank.trainers import Recipe
from anyrank.trainers.batching.sampler import GlobalBatchSampler
from anyrank.trainers.optim import PhaseLength, lr_factor
from anyrank.trainers.recipe import RecipeFunction, all_phases
from anyrank.trainers.trainer import Trainer


def mean_loss(state, part):
    recipe = toy_recipe()
    model = recipe.model.double().eval()
    model.load_state_dict(state)
    inputs, labels = getattr(recipe, part).tensors
    return toy_loss(model, (inputs.double(), labels)).mean().item()


@pytest.mark.parametrize(("processes", "accumulate", "clip"), [(1, 1, 0.3), (3, 1, 1e9), (3, 2, 0.3)])
def test_equals_a_plain_pytorch_loop(processes, accumulate, clip, tmp_path):
    flags = ["--epochs", 3, "--optimizer", "sgd", "--lr", 0.2, "--schedule", "cosine", "--weight-decay", 0.01]
    flags += ["--clip", clip, "--accumulate", accumulate, "--precision", "fp64"]
    train(tmp_path, *TOY, *flags, processes=processes, hook=toy())

    recipe = toy_recipe()
    model, (inputs, labels) = recipe.model.double(), recipe.train.tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
    sampler, losses, rates, norms = GlobalBatchSampler(18, 4, seed=0, training=True), [], [], []
    for epoch in range(3):
        sampler.seek(epoch)
        for spec in sampler:
            parts = torch.tensor(spec.indices).split(4 // accumulate)
            loss = torch.cat([toy_loss(model, (inputs[part].double(), labels[part])) for part in parts]).mean()
            optimizer.zero_grad()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
            optimizer.step()
            losses.append(loss.item())
            rates += schedule.get_last_lr()
            schedule.step()

    assert max(norms) > 0.3
    assert largest_gap(weights(tmp_path), model.state_dict()) < 1e-12
    assert [row["train/loss"] for row in rows(tmp_path)] == pytest.approx(losses, abs=1e-12)
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx(rates, abs=1e-12)
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(mean_loss(model.state_dict(), "val"), abs=1e-12)


def test_linear_schedule_falls_by_epoch_and_warmup_rises_by_step():
    assert [lr_factor("linear", step, step // 2, PhaseLength(4, 2)) for step in range(8)] == [
        1,
        1,
        0.75,
        0.75,
        0.5,
        0.5,
        0.25,
        0.25,
    ]
    assert [lr_factor("constant", step, 0, PhaseLength(4, 2), warmup=4) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_early_stopping_keeps_the_best_weights_and_tests_those(tmp_path):
    train(tmp_path, *TOY, "--epochs", 99, "--patience", 3, "--lr", 0.3, "--precision", "fp64", processes=2, hook=toy())
    result, scores = summary(tmp_path), [row["val/loss"] for row in rows(tmp_path) if "val/loss" in row]
    assert result["status"] == "done"
    assert result["best_epoch"] == scores.index(min(scores)) + 1 == len(scores) - 3
    assert result["val"]["loss"] == min(scores) == pytest.approx(mean_loss(weights(tmp_path, "best"), "val"))
    assert result["test"]["loss"] == pytest.approx(mean_loss(weights(tmp_path, "best"), "test"))
    assert scores[-1] == pytest.approx(mean_loss(weights(tmp_path), "val"))
    assert not any(name.startswith("test/") for row in rows(tmp_path) for name in row)


def without_held_out(recipe):
    recipe.model.unused = nn.Parameter(torch.ones(2))
    return replace(recipe, val=None, test=None)


def test_trains_without_validation_and_with_an_unused_parameter(tmp_path):
    train(tmp_path, *TOY, "--epochs", 2, processes=2, hook=toy(without_held_out))
    assert (summary(tmp_path)["steps"], summary(tmp_path)["val"]) == (10, {})
    assert largest_gap(weights(tmp_path), weights(tmp_path, "best")) == 0


def test_the_run_folder_is_complete_and_its_config_repeats_the_run(tmp_path):
    first, second = tmp_path / "<b>first", tmp_path / "second"
    train(first, *small("uvae"), "--epochs", 2)
    assert {path.name for path in first.glob("[!.]*")} == {
        *("config.yaml", "metrics.jsonl", "summary.json", "report.html"),
        *("model.safetensors", "best.safetensors", "checkpoints"),
    }
    config = yaml.safe_load((first / "config.yaml").read_text())
    assert (config["format_version"], config["size"], config["precision"]) == (2, "40x72", "fp32")
    columns = {"step", "epoch", "train/loss", "samples_per_s", "memory/rank0_mib", "memory/imbalance", "data/wait_s"}
    assert columns | {"val/dice", "val/kl", "val/active_units"} <= rows(first)[-1].keys()
    assert [(row["step"], row["epoch"]) for row in rows(first)] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    result = summary(first)
    assert (result["status"], result["device"], len(result["peak_memory_mib"])) == ("done", "cpu", 1)
    assert 0 <= result["test"]["dice"] <= 1 < result["samples_per_s"]
    with safe_open(first / "best.safetensors", "pt") as stored:
        facts = json.loads(stored.metadata()["facts"])
    assert facts == {"shape": [1, 40, 72], "classes": ["background", "foreground"]}
    page = (first / "report.html").read_text()
    assert "<polyline" in page
    assert "&lt;b&gt;first" in page
    assert "<b>" not in page

    train(second, "--config", first / "config.yaml")
    assert largest_gap(weights(first), weights(second)) == 0


@pytest.mark.parametrize("model", zoo_with_quick("uvae"))
def test_bf16_runs_in_lower_precision_but_keeps_fp32_weights(model, tmp_path):
    for precision in ("fp32", "bf16"):
        flags = [*small(model), "--max-steps", 11, "--precision", precision]
        flags += ["--backend", "snntorch"] * (model == "snn")  # the event kernel stays in float32
        assert "Warning" not in train(tmp_path / precision, *flags, processes=2).output
    mixed = weights(tmp_path / "bf16")
    assert {tensor.dtype for tensor in mixed.values() if tensor.is_floating_point()} == {torch.float32}
    assert largest_gap(mixed, weights(tmp_path / "fp32")) > 1e-5
    first_losses = [rows(tmp_path / precision)[0]["train/loss"] for precision in ("fp32", "bf16")]
    assert first_losses[1] == pytest.approx(first_losses[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "processes"),
    [
        ("snn", 1),
        ("hebbian", 1),
        ("hebbian", 2),
        *(pytest.param(model, 1, marks=pytest.mark.long) for model in ("uvae", "barlow")),
    ],
)
def test_compiling_changes_nothing(model, processes, tmp_path):
    flags = [*small(model), "--precision", "fp64", "--max-steps", 11]
    train(tmp_path / "eager", *flags)
    start_training(tmp_path / "fast", *flags, "--compile", processes=processes).wait(seconds=550)
    assert summary(tmp_path / "fast")["processes"] == processes
    assert largest_gap(weights(tmp_path / "eager"), weights(tmp_path / "fast")) < 1e-9


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_recipes_follow_their_input_to_another_device_and_read_nothing_back(model):
    """The meta device holds no values, so a wait for one raises, as does a tensor left on the CPU."""
    recipe = build_recipe(parse_training(small(model)))
    recipe.model.to("meta")
    batch = [part.to("meta") for part in torch.utils.data.default_collate([recipe.train[0], recipe.train[1]])]
    keys = torch.arange(2, device="meta")
    if recipe.augment:
        batch = recipe.augment(batch, keys)
    for phase in all_phases(recipe):
        work = phase.loss or phase.rule.statistics
        terms = RecipeFunction(getattr(work, "embed", work))(recipe.model, batch, keys=keys)
        terms = work.combine(recipe.model, terms) if hasattr(work, "combine") else terms
        assert {value.device.type for value in terms.values()} == {"meta"}
        if phase.loss:
            terms["loss"].sum().backward()
        else:
            assert phase.rule.change(recipe.model, terms, 2)["weight"].is_meta
    assert torch.empty(1).device.type == "cpu"


class PrintReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), settings=None):
        if function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
            print("host read", flush=True)
        return function(*arguments, **(settings or {}))


def print_reads_in_steps():
    toy()()
    step = Trainer._train_batch

    def watched(self, batch):
        with PrintReads():
            step(self, batch)

    Trainer._train_batch = watched


def test_a_step_reads_from_the_device_once(tmp_path):
    flags = [*TOY, "--max-steps", 4, "--accumulate", 2, "--clip", 1, "--no-calibrate"]  # As the zoo runs.
    reads = train(tmp_path, *flags, processes=2, hook=print_reads_in_steps).output.count("host read")
    assert reads == 2 * (4 + 1)  # After the first update, the ranks also agree that its state has fitted.


def with_misnamed_loss(recipe):
    return replace(recipe, loss=lambda model, batch: {"total": toy_loss(model, batch)})


def test_a_malformed_loss_is_bad_input(tmp_path):
    job = start_training(tmp_path, *TOY, processes=2, hook=toy(with_misnamed_loss)).wait(2)
    assert job.output.count('with the key "loss"') == 1


def test_a_recipe_needs_a_loss_or_phases():
    with pytest.raises(RuntimeError, match="either a loss or a list of phases"):
        Recipe(model=nn.Linear(1, 1), train=[1])
