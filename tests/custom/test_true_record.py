"""A run's folder says what was really trained: the options, the optimizer, the data and the recipe's source."""

import json
import shutil

import numpy as np
import pytest
import torch
from jobs import spawn, summary
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import Dataset

import anyrank
from anyrank import cli
from anyrank.commands.compare import compare_runs

QUIET = {"log_with": ["none"]}


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square()


def regression(**fields):
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(40, 3, generator=generator), torch.randn(40, generator=generator)
    defaults = {"model": nn.Linear(3, 1), "train": samples} | ({} if "phases" in fields else {"loss": squared_error})
    return anyrank.Recipe(**defaults | fields)


OWN_OPTIMIZER = {"optimizer": lambda parameters: torch.optim.RMSprop(parameters, lr=0.02, weight_decay=0.25)}
OWN_SCHEDULE = {"schedule": lambda optimizer, steps: OneCycleLR(optimizer, 0.1, total_steps=steps)}
OWN_PHASE = {"phases": [anyrank.Phase(name="only", loss=squared_error, epochs=1, lr=0.1)]}


@pytest.mark.parametrize(
    ("fields", "option"),
    [
        (OWN_OPTIMIZER, {"optimizer": "adam"}),
        (OWN_OPTIMIZER, {"weight_decay": 0.5}),
        (OWN_SCHEDULE, {"schedule": "cosine"}),
        (OWN_SCHEDULE, {"lr": 0.5}),
        (OWN_PHASE, {"lr": 0.5}),
        (OWN_PHASE, {"epochs": 3}),
        ({"val": (torch.ones(2, 3), torch.ones(2))}, {"val_fraction": 0.5}),
        ({}, {"patience": 2}),
        ({}, {"accumulate": 2, "shards": 2}),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused_by_name(fields, option, tmp_path):
    flag = "--" + next(iter(option)).replace("_", "-")
    with pytest.raises(anyrank.UsageError, match=f"{flag} would have no effect"):
        anyrank.train(regression(**fields), out=tmp_path, **option, **QUIET)


def test_a_scheduler_may_take_its_peak_from_the_given_rate(tmp_path):
    def schedule(optimizer, steps):
        return OneCycleLR(optimizer, 10 * optimizer.param_groups[0]["lr"], total_steps=steps)

    run = anyrank.train(regression(schedule=schedule), out=tmp_path, lr=0.01, **QUIET)
    assert run.summary["optimizers"]["train"]["groups"][0]["lr"] == pytest.approx(0.1)


def test_a_run_records_the_recipes_own_optimizer_and_can_be_repeated_from_its_config(tmp_path):
    run = anyrank.train(regression(**OWN_OPTIMIZER, **OWN_SCHEDULE), out=tmp_path / "a", epochs=2, **QUIET)
    assert [run.options[name] for name in ("optimizer", "weight_decay", "schedule")] == [None, None, None]
    used = run.summary["optimizers"]["train"]
    assert (used["class"], used["schedule"], used["groups"][0]["weight_decay"]) == ("RMSprop", "OneCycleLR", 0.25)

    config = tmp_path / "a/config.yaml"
    assert anyrank.train(regression(**OWN_OPTIMIZER), out=tmp_path / "b", config=config).options["optimizer"] is None
    assert anyrank.train(regression(), out=tmp_path / "c", config=config).options["optimizer"] == "adam"


def test_a_schedule_may_name_its_length_as_other_libraries_do(tmp_path):
    def schedule(opt, num_training_steps):
        return LambdaLR(opt, lambda step: 1 - step / num_training_steps)

    run = anyrank.train(regression(schedule=schedule), out=tmp_path / "a", epochs=2, lr=1, log_every=1, **QUIET)
    assert [row["lr"] for row in run.history] == [1, 0.75, 0.5, 0.25]
    with pytest.raises(anyrank.UsageError, match="takes 'num_warmup_steps', which anyrank cannot fill"):
        anyrank.train(regression(schedule=lambda opt, num_warmup_steps: None), out=tmp_path / "b", **QUIET)


def test_a_run_that_is_done_keeps_its_options(tmp_path):
    anyrank.train(regression(), out=tmp_path, epochs=2, lr=0.01, **QUIET)
    run = anyrank.train(regression(), out=tmp_path, resume=True, lr=0.5, epochs=1, init=tmp_path)
    assert [run.options[name] for name in ("lr", "epochs", "init")] == [0.01, 2, None]

    run = anyrank.train(regression(), out=tmp_path, resume=True, lr=0.5, epochs=3)
    assert (run.options["lr"], run.history[-1]["lr"]) == (0.5, 0.5)
    assert "--lr changed from 0.01 to 0.5 at step 4." in compare_runs([tmp_path], tmp_path / "compare.html")


def with_optimizer(make, frozen=False):
    model = nn.Linear(3, 1)
    model.bias.requires_grad_(not frozen)
    return regression(model=model, optimizer=make)


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (with_optimizer(lambda each: torch.optim.AdamW(each, weight_decay=0.5)), "weight_decay changed from 0.01 to"),
        (with_optimizer(torch.optim.RMSprop), "changed from AdamW to RMSprop"),
        (with_optimizer(lambda each: torch.optim.AdamW([{"params": one} for one in each])), "from 1 to 2 parameter"),
        (with_optimizer(torch.optim.AdamW, frozen=True), "the parameters of the optimizer changed"),
    ],
)
def test_an_edited_optimizer_is_refused_by_name(edited, message, tmp_path):
    anyrank.train(with_optimizer(torch.optim.AdamW), out=tmp_path, max_steps=1, **QUIET)
    with pytest.raises(anyrank.UsageError, match=message):
        anyrank.train(edited, out=tmp_path, resume=True)


def test_an_edited_rate_is_applied_and_named(tmp_path):
    anyrank.train(with_optimizer(torch.optim.AdamW), out=tmp_path, max_steps=1, **QUIET)
    run = anyrank.train(with_optimizer(lambda each: torch.optim.AdamW(each, lr=0.5)), out=tmp_path, resume=True)
    assert run.summary["warnings"] == ["the optimizer's lr changed from 0.001 to 0.5 at step 1."]
    assert run.history[-1]["lr"] == 0.5


class Table(Dataset):
    def __init__(self, labels, scale=1.0):
        self.inputs = scale * torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(0))
        self.labels = labels
        self.cache = np.zeros(len(labels))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.cache[index] += 1
        label = self.labels[index]
        return self.inputs[index], float(len(label[1]) if isinstance(label, tuple) else label)


@pytest.mark.parametrize("form", [list, np.array, torch.FloatTensor, lambda ys: [("a/b.png", "x" * y) for y in ys]])
@pytest.mark.parametrize("val_fraction", [0, 0.25])
def test_one_changed_label_is_refused(form, val_fraction, tmp_path):
    labels = [1, 2] * 100
    anyrank.train(regression(train=Table(form(labels))), out=tmp_path, max_steps=1, val_fraction=val_fraction, **QUIET)
    labels[101], labels[102] = labels[102], labels[101]
    with pytest.raises(anyrank.UsageError, match=r"the contents of the \w+ data changed"):
        anyrank.train(regression(train=Table(form(labels))), out=tmp_path, resume=True)


def test_a_filled_cache_and_other_rounding_are_the_same_data(tmp_path):
    dataset = Table([1, 2] * 100)
    anyrank.train(regression(train=dataset), out=tmp_path, max_steps=2, **QUIET)
    dataset.inputs *= 1 + 2e-7
    assert anyrank.train(regression(train=dataset), out=tmp_path, resume=True, epochs=1).summary["status"] == "done"


def identifying(seed, own_split: bool = False):
    """Its validation score tells which samples were validated on."""
    samples = torch.utils.data.TensorDataset(torch.ones(20, 3), 2.0 ** torch.arange(20))
    train, val = torch.utils.data.random_split(samples, [15, 5]) if own_split else (samples, None)
    return regression(train=train, val=val, metrics=lambda model, batch: {"members": batch[1]})


@pytest.mark.parametrize("split", [{"val_fraction": 0.25}, {"fold": "2/4"}, {"own_split": True}])
def test_init_keeps_the_split_of_the_same_data(split, tmp_path):
    first = anyrank.train(identifying, out=tmp_path / "a", seed=1, epochs=1, **split, **QUIET)
    again = {"own_split": "own_split" in split, "epochs": 1, **QUIET}
    second = anyrank.train(identifying, out=tmp_path / "b", init=first.folder, seed=2, **again)
    third = anyrank.train(identifying, out=tmp_path / "c", init=second.folder / "model.safetensors", **again)
    assert first.summary["val"]["members"] == second.summary["val"]["members"] == third.summary["val"]["members"]
    assert second.summary["warnings"] == []


def test_init_with_a_split_of_ones_own_choosing_says_what_the_weights_have_seen(tmp_path):
    first = anyrank.train(identifying, out=tmp_path / "a", epochs=1, val_fraction=0.25, **QUIET)
    second = anyrank.train(identifying, out=tmp_path / "b", init=first.folder, epochs=1, val_fraction=0.5, **QUIET)
    assert "trained with another validation split" in second.summary["warnings"][0]


def test_a_rising_weight_in_the_loss_does_not_make_the_first_epoch_best(tmp_path):
    def loss(model, batch, epoch):
        return (1 + epoch) * squared_error(model, batch)

    samples = torch.eye(3), torch.full((3,), 5.0)
    run = anyrank.train(regression(train=samples, val=samples, loss=loss), out=tmp_path, epochs=3, **QUIET)
    assert run.history[0]["val/loss"] < run.history[-1]["val/loss"]
    assert (run.summary["best_epoch"], run.summary["chosen_by"]) == (3, "val/final_loss")


NET = """
import torch
from torch import nn
from layers import Body

import anyrank


def recipe():
    inputs = torch.randn(16, 2)
    return anyrank.Recipe(
        model=nn.Sequential(Body(), nn.ReLU()),
        train=inputs,
        val=inputs,
        loss=lambda model, batch: (model(batch) - 1).square(),
        predict=lambda model, batch: model(batch),
    )
"""
LAYERS = """
from torch import nn


class Body(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, inputs):
        return 2 * super().forward(inputs)
"""


def run_command(folder, *words, status=0):
    return spawn(cli.main, [str(word) for word in words], cwd=folder).wait(status).output


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "layers.py").write_text(LAYERS)
    run_command(tmp_path, "train", "--model", "net.py", "--out", "run", "--epochs", 2, "--log-with", "none")
    return tmp_path


def scores_in(output):
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.mark.parametrize(("file", "old", "new"), [("net.py", "ReLU", "Tanh"), ("layers.py", "2 * super", "3 * super")])
def test_old_weights_are_not_scored_in_an_edited_network(file, old, new, project):
    edit(project / file, old, new)
    output = run_command(project, "eval", "run", status=2)
    assert all(text in output for text in ("another network", f"{file}:", old, new))

    scores = scores_in(run_command(project, "eval", "run", "--model", "run/recipe-source/net.py"))
    assert scores["loss"] == pytest.approx(summary(project / "run")["val"]["loss"])
    assert scores["chose_the_weights"]
    assert "has been edited since the run" in run_command(project, "eval", "run", "--model", "net.py")


def test_other_edits_are_applied_and_named_and_the_run_keeps_each_version(project):
    edit(project / "layers.py", "class Body", "# A comment is no edit.\nclass Body")
    assert "edited" not in run_command(project, "eval", "run")

    edit(project / "net.py", "- 1)", "- 2)")
    assert "net.py:15 has `loss=lambda model, batch: (model(batch) - 2)" in run_command(project, "eval", "run")
    run_command(project, "train", "--resume", "--out", "run", "--epochs", 3)
    assert any("The recipe was edited at step 2: net.py:15" in text for text in summary(project / "run")["changes"])
    assert (project / "run/recipe-source/net.py").read_text() == (project / "net.py").read_text()
    assert (project / "run/recipe-source/until-step-2/net.py").read_text() == NET


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_recipe_that_came_with_a_folder_runs_only_when_the_user_names_it(is_relative, project):
    received = shutil.copytree(project / "run", project / "received")
    file = project / "notes.py" if is_relative else received / "notes.py"
    file.write_text(f"open({str(project / 'it-ran')!r}, 'w').close()\n{NET}")
    shutil.copy(project / "layers.py", received)
    edit(received / "config.yaml", str(project / "net.py"), "notes.py" if is_relative else str(file))

    run_command(project, "report", "received")
    run_command(project, "compare", "received", "run")
    for words in (["eval", "received"], ["export", "received"], ["train", "--out", "received", "--resume", "--help"]):
        assert f"{file}, which came with that folder" in run_command(project, *words, status=2)
    with pytest.raises(anyrank.UsageError, match="came with that folder"), pytest.MonkeyPatch.context() as patch:  # noqa: PT012
        patch.chdir(project)
        _ = anyrank.load(received).model
    assert not (project / "it-ran").exists()

    run_command(project, "eval", "received", "--model", file)
    assert (project / "it-ran").exists()


def test_ones_own_recipe_in_the_runs_folder_needs_no_question_and_is_named(project):
    run_command(project, "train", "--model", "net.py", "--out", ".", "--max-steps", 1, "--log-with", "none")
    output = run_command(project, "train", "--resume", "--out", ".")
    assert f"importing the run's recipe, {project / 'net.py'}" in output


def test_files_of_ones_own_are_not_replaced(project):
    (project / "labels.csv").write_text("mine")
    assert "--overwrite" in run_command(project, "eval", "run", "--cases", "labels.csv", status=2)
    assert (project / "labels.csv").read_text() == "mine"
    run_command(project, "eval", "run", "--cases", "labels.csv", "--overwrite")
    assert (project / "labels.csv").read_text().startswith('"sample"')

    config = project / "experiment/config.yaml"
    config.parent.mkdir()
    for text in ("model: net.py\n", "# With my notes.\n" + (project / "run/config.yaml").read_text()):
        config.write_text(text)
        run_command(project, "train", "--config", config, "--out", config.parent, "--resume", status=2)
        assert config.read_text() == text


def test_the_score_that_chose_the_weights_is_labelled(project):
    assert summary(project / "run")["chosen_by"] == "val/loss"
    assert "optimistic" in (project / "run/report.html").read_text()
    assert "optimistic" in run_command(project, "compare", "run")
    assert "chose_the_weights" not in scores_in(run_command(project, "eval", "run/model.safetensors"))


def test_the_printed_command_resumes_on_as_many_processes(project):
    words = ["train", "--model", "net.py", "--out", "two ranks", "--max-steps", "1", "--log-with", "none"]
    output = spawn(cli.main, words, processes=2, cwd=project).wait().output
    assert "anyrank train --resume --out 'two ranks' --processes 2\n" in output
