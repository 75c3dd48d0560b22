"""What an own recipe is told when it cannot be used as it is."""

import sys
import textwrap

import pytest
import torch
import toys
from jobs import largest_gap, start_training, train, weights
from own_recipes import mean_loss, mlp, samples, simple
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

import anyrank

QUICK = {"epochs": 1, "batch_size": 4, "wandb": "disabled"}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(samples(4))


class Head(nn.Linear):
    def forward(self, model, batch):
        return super().forward(model(batch[0]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda: {"train": iter(samples(4))}, "can be read only once.*IterableDataset"),
        (lambda: {"train": data.DataLoader(Stream(), batch_size=None)}, "batch_size=None"),
        (lambda: {"train": Stream(), "schedule": "cosine"}, "--steps-per-epoch"),
        (lambda: {"train": Stream(), "augment": lambda batch, total_steps: batch}, "--steps-per-epoch"),
        (lambda: {"val": data.RandomSampler(range(3))}, "`val` is a RandomSampler"),
        (lambda: {"train": []}, "`train` has no samples"),
        (lambda: {"model": nn.Linear}, "instance of nn.Module"),
        (lambda: {"loss": nn.CrossEntropyLoss()}, "gets the model and a batch"),
        (lambda: {"loss": Head(3, 1)}, "Head has parameters that are not the model's"),
        (lambda: {"loss": lambda model, batch: (mean_loss(model, batch), 1)}, "'loss' is tuple"),
        (lambda: {"loss": lambda model, batch: model(batch[0]).flatten()}, r"has the shape \[6\] for a batch of 2"),
        (lambda: {"optimizer": torch.optim.SGD(mlp().parameters())}, "not the model's"),
        (lambda: {"loss": lambda model, batch: mean_loss(model, batch).item()}, "has no gradient"),
        (lambda: {"train": (torch.rand(3, 4), torch.arange(2))}, "differ in length: 3, 2"),
        (lambda: {"optimizer": torch.optim.LBFGS}, "LBFGS"),
        (lambda: {"schedule": lr_scheduler.ReduceLROnPlateau, "val": None}, "ReduceLROnPlateau needs validation"),
        (lambda: {"schedule": lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1)}, "how often"),
        (lambda: {"schedule": "cosin"}, "no schedule 'cosin'"),
        (lambda: {"monitor": "acuracy"}, "monitors 'acuracy'.*loss"),
    ],
)
def test_is_refused_with_the_fix(fields, message, tmp_path):
    with pytest.raises(anyrank.UsageError, match=message):
        anyrank.train(simple(**fields()), out=tmp_path, **QUICK)
    anyrank.train(simple(), out=tmp_path, **QUICK)  # the folder is still free


@pytest.mark.parametrize(
    ("options", "batch_size", "steps"),
    [({}, 3, 3), ({"batch_size": 4}, 4, 2), ({"batch_size": 4, "drop_last": False}, 4, 3)],
)
def test_a_dataloaders_batching_is_the_default(options, batch_size, steps, tmp_path):
    recipe = simple(train=data.DataLoader(samples(4), 3, shuffle=True, drop_last=True))
    run = anyrank.train(recipe, out=tmp_path, epochs=1, wandb="disabled", **options)
    assert (run.options["batch_size"], run.summary["steps"]) == (batch_size, steps)
    assert run.summary["warnings"] == []


def test_validation_is_split_off_only_on_request(tmp_path):
    whole = anyrank.train(simple(val=None), out=tmp_path / "whole", **QUICK)
    split = anyrank.train(simple(val=None), out=tmp_path / "split", val_fraction=0.2, **QUICK)
    assert [(run.summary["steps"], list(run.summary["val"])) for run in (whole, split)] == [(3, []), (2, ["loss"])]


FILE = """
import torch, anyrank
from neighbour import WIDTH

INPUTS = torch.rand(10, 4)

class Rows:
    def __len__(self): return len(INPUTS)
    def __getitem__(self, index): return INPUTS[index] * SCALE

def loss(model, x):
    return model(x[torch.randperm(len(x))] if SHUFFLE else x).square()

def recipe(data="1", seed=None):
    global SCALE
    SCALE = float(data)
    model = torch.nn.Linear(4, WIDTH)
    return anyrank.Recipe(model=model, train=Rows(), loss=loss, collate=lambda rows: torch.stack(rows))

def no_recipe(): return 3
def needs(size): ...
SHUFFLE = False
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my models").mkdir()
    (folder / "neighbour.py").write_text("WIDTH = 2")
    (folder / "toys.py").write_text(FILE)  # a name that is taken
    yield folder / "toys.py"
    sys.modules.pop("neighbour", None)
    assert sys.modules["toys"] is toys


@pytest.mark.slow
def test_a_file_trains_with_spawned_workers_resumes_from_elsewhere_and_loads(file, tmp_path):
    flags = ["--model", "my models/toys.py:recipe", "--batch-size", 4, "--epochs", 2, "--precision", "fp64"]
    start_training(None, *flags, "--max-steps", 2, "--workers", 1, "--start-method", "spawn", cwd=tmp_path).wait()
    train(tmp_path / "runs/toys", "--resume", processes=2)
    alone = anyrank.train(f"{file}:recipe", batch_size=4, epochs=2, precision="fp64", wandb="disabled")
    assert str(alone.folder) == "runs/toys-2"
    assert largest_gap(anyrank.load("runs/toys").model.state_dict(), alone.weights) < 1e-12


def test_a_moved_file_resumes_but_other_data_or_another_model_does_not(file):
    anyrank.train(file, out="run", max_steps=1, **QUICK)
    moved = file.rename(file.with_name("moved.py"))
    with pytest.raises(anyrank.UsageError, match="There is no file"):
        anyrank.train(out="run", resume=True)
    with pytest.raises(anyrank.UsageError, match="contents of the training data changed"):
        anyrank.train(moved, out="run", resume=True, data="2")
    moved.write_text(FILE.replace("4, WIDTH", "4, 3"))
    with pytest.raises(anyrank.UsageError, match=r"(?s)does not fit the weights of the checkpoint.*size mismatch"):
        anyrank.train(moved, out="run", resume=True)
    moved.write_text(FILE)
    assert anyrank.train(moved, out="run", resume=True).summary["status"] == "done"


@pytest.mark.parametrize(
    ("function", "more", "message"),
    [
        ("recpe", "", "has no function 'recpe'. It has loss, recipe, no_recipe, needs"),
        ("no_recipe", "", "gives int"),
        ("needs", "", "needs 'size'"),
        ("recipe", "anyrank.train(recipe)", "starts a run of its own"),
    ],
)
def test_a_bad_file_is_named(function, more, message, file):
    file.write_text(FILE + textwrap.dedent(more))
    with pytest.raises(anyrank.UsageError, match=message):
        anyrank.train(f"{file}:{function}", **QUICK)


def test_a_draw_that_cannot_be_keyed_is_that_of_one_process(file, tmp_path):
    file.write_text(FILE + "SHUFFLE = True")
    for processes in (1, 2):
        flags = ["--model", file, "--batch-size", 4, "--epochs", 2, "--precision", "fp64"]
        assert "warning:" not in train(tmp_path / str(processes), *flags, processes=processes).output
    assert largest_gap(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-9


def test_so_is_a_draw_that_starts_late(tmp_path):
    def loss(model, batch):
        late = model.training and model.steps.add_(1) > 2
        return mean_loss(model, (batch[0] + torch.rand_like(batch[0]) if late else batch[0], batch[1]))

    def recipe():
        (model := mlp()).register_buffer("steps", torch.tensor(0))
        return simple(model, loss=loss)

    options = QUICK | {"epochs": 3, "precision": "fp64", "guards": False}
    whole, split = (anyrank.train(recipe, out=tmp_path / str(n), accumulate=n, **options) for n in (1, 2))
    assert split.summary["warnings"] == []
    assert largest_gap(whole.weights, split.weights) < 1e-9
