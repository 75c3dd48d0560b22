"""A frozen part that the recipe has left in eval mode stays so. Everything else trains."""

import copy

import pytest
import torch
import torch.nn.functional as F
from jobs import largest_gap
from torch import nn

import anyrank
from anyrank.trainers.modes import Modes

QUIET = {"log_with": ["none"], "precision": "fp64"}
STEPS = 6


def pretrained():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    net[1].running_mean.fill_(-1)
    return net


def distillation(way):
    torch.manual_seed(0)
    model = nn.ModuleDict({"student": nn.Linear(4, 2), "teacher": pretrained().eval()}).double()
    model.teacher.requires_grad_(way != "requires_grad")
    inputs = torch.randn(16, 4, dtype=torch.float64)

    def loss(model, batch):
        with torch.set_grad_enabled(torch.is_grad_enabled() and way != "no_grad"):
            targets = model.teacher(batch)
        return F.mse_loss(model.student(batch), targets.detach() if way == "detach" else targets)

    def optimizer(model):
        return torch.optim.SGD((model.student if way == "optimizer" else model).parameters(), lr=0.1)

    if way == "phase":
        phases = [anyrank.Phase(name="student", loss=loss, parameters=lambda model: model.student.parameters())]
        return anyrank.Recipe(model=model, train=inputs, val=inputs, phases=phases, optimizer=optimizer), loss
    return anyrank.Recipe(model=model, train=inputs, val=inputs, loss=loss, optimizer=optimizer), loss


@pytest.mark.parametrize(
    ("way", "processes"),
    [("requires_grad", 1), ("no_grad", 2), ("detach", 1), ("optimizer", 1), ("phase", 1)],
)
def test_a_frozen_teacher_gives_the_targets_of_a_plain_loop(way, processes, tmp_path):
    recipe, loss = distillation(way)
    plain = copy.deepcopy(recipe.model)
    optimizer = torch.optim.SGD(plain.student.parameters(), lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(plain, recipe.train).backward()
        optimizer.step()

    run = anyrank.train(recipe, out=tmp_path, epochs=STEPS, processes=processes, **QUIET)
    assert (run.summary["processes"], run.summary["warnings"]) == (processes, [])
    assert largest_gap(run.weights, plain.state_dict()) < 1e-12


def modes_in_training(model):
    Modes(model).train()
    return {name for name, module in model.named_modules() if module.training}


class HubModel(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


def test_a_model_that_loads_in_eval_mode_trains_with_dropout_even_in_its_frozen_blocks():
    assert modes_in_training(HubModel.from_pretrained()) == {"", "0", "0.0", "0.1", "1", "2"}
    partly_frozen = HubModel.from_pretrained()
    partly_frozen[:2].requires_grad_(False)
    assert modes_in_training(partly_frozen) == {"", "0", "0.0", "0.1", "2"}


def test_a_whole_frozen_model_from_a_hub_stays_in_eval_mode():
    model = nn.Sequential(HubModel.from_pretrained().requires_grad_(False), nn.Linear(2, 2))
    assert modes_in_training(model) == {"", "1"}


def test_a_backbone_in_eval_mode_trains_if_it_learns(tmp_path):
    model = nn.Sequential(pretrained().eval(), nn.Linear(2, 1))
    recipe = anyrank.Recipe(model=model, train=torch.randn(8, 4), loss=lambda model, batch: model(batch).square())
    anyrank.train(recipe, out=tmp_path, epochs=2, **QUIET)
    assert model[0][1].num_batches_tracked == 2


def test_a_second_run_of_a_model_keeps_the_modes_of_the_first():
    model = nn.ModuleDict({"student": pretrained(), "momentum": pretrained().requires_grad_(False)})
    first = modes_in_training(model)
    assert "momentum.1" in first
    assert modes_in_training(model.eval()) == first

    model.student.requires_grad_(False)
    assert not any(name.startswith("student") for name in modes_in_training(model.eval()))
