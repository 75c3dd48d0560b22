"""A seeded property test: a recipe of awkward pieces is the same on 1 and 2 processes, or its run is refused."""

import math
import random
from dataclasses import dataclass

import awkward_recipes as recipes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jobs import largest_gap, spawn
from torch import nn

import anyrank
from anyrank.checks.hooks import guards

SOUND_PIECES = ["batch norm", "dropout", "shared", "complex", "branch", "rare term", "double backward", "checkpoint"]
COUPLING_PIECES = [
    "late codebook",
    "late coupling",
    "rare mask",
    "contrast",
    "class weights",
    "noise",
    "batch norm in a branch",
]


@dataclass(frozen=True)
class Case:
    seed: int
    pieces: tuple
    samples: int
    batch_size: int
    accumulate: int

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        pieces = rng.sample(SOUND_PIECES, rng.randint(2, 5)) + rng.sample(COUPLING_PIECES, rng.choice([0, 1, 2]))
        if "checkpoint" in pieces and "double backward" in pieces:
            pieces.remove("checkpoint")  # torch refuses the two together, even on one process.
        return cls(seed, tuple(pieces), rng.randint(20, 35), rng.randint(6, 11), rng.choice([1, 1, 2]))

    def recipe(self):
        return anyrank.Recipe(
            model=Net(self.pieces), train=recipes.points(self.samples), val=recipes.points(9), loss=loss
        )


class Net(nn.Module):
    def __init__(self, pieces):
        super().__init__()
        self.pieces = pieces
        shared = nn.Linear(6, 6, bias=False)
        layers = {
            "batch norm": nn.BatchNorm1d(6, eps=0.1),
            "dropout": nn.Dropout(0.2),
            "shared": nn.Sequential(shared, nn.Tanh(), shared),
            "complex": recipes.Spectral(),
            "checkpoint": recipes.Checkpointed(nn.Linear(6, 6, bias=False), nn.Tanh()),
            "late codebook": recipes.Codebook(),
        }
        self.body = recipes.net(*(layers[piece] for piece in pieces if piece in layers))
        self.expert = nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("calls", torch.tensor(0))


def loss(model, batch):
    inputs, labels = batch
    is_rare = labels == recipes.RARE
    has_penalty = "double backward" in model.pieces and model.training
    if "batch norm in a branch" in model.pieces and is_rare.any():
        model.norm(inputs.view(-1, 2, 2))
    logits = model.body(inputs.requires_grad_(has_penalty))
    if "branch" in model.pieces and is_rare.any():
        logits = torch.where(is_rare[:, None], model.expert(logits), logits)
    if "late coupling" in model.pieces and model.training and model.calls.add_(1) > 3:
        logits = logits - 0.1 * logits.mean(0)

    if "noise" in model.pieces:
        logits = logits + torch.as_tensor(np.random.randn(*logits.shape))

    terms = {"loss": F.cross_entropy(logits, labels, reduction="none")}
    if "contrast" in model.pieces:
        terms["loss"] = terms["loss"] + 0.1 * (logits @ logits.T).logsumexp(1)
    if "class weights" in model.pieces:
        terms["loss"] = terms["loss"] + F.cross_entropy(logits, labels, logits.new_tensor([1, 1, 5]))
    if "rare term" in model.pieces and is_rare.any():
        terms["rare"] = terms["loss"] * is_rare
    if has_penalty:
        (slopes,) = torch.autograd.grad(logits[:, 0].sum(), inputs, create_graph=True)
        terms["loss"] = terms["loss"] + 0.1 * slopes.square().sum(1)
    if "rare mask" in model.pieces:
        terms["loss"] = (terms["loss"] * ~is_rare).sum() / (~is_rare).sum().clamp(min=1)
    return terms


def train_cases(root, cases):
    guards.BUDGET_SECONDS_PER_DOUBLING = math.inf  # Otherwise, what is found would depend on the machine's speed.
    for case in cases:
        options = {"batch_size": case.batch_size, "accumulate": case.accumulate, "seed": case.seed, "epochs": 2}
        options |= {"optimizer": "sgd", "lr": 0.05, "precision": "fp64", "threads": 1, "wandb": "disabled"}
        anyrank.train(case.recipe, out=root / str(case.seed), **options)


@pytest.mark.parametrize(
    "seeds", [[0, 1, 2, 3, 29], *(pytest.param(range(n, n + 20), marks=pytest.mark.long) for n in (4, 24, 44))]
)
def test_agrees_or_is_refused(seeds, tmp_path):
    cases = [Case.draw(seed) for seed in seeds]
    spawn(train_cases, tmp_path / "1", cases).wait(seconds=400)
    may_end = [case for case in cases if "batch norm in a branch" in case.pieces]
    spawn(train_cases, tmp_path / "2", [case for case in cases if case not in may_end], processes=2).wait(seconds=400)
    for case in may_end:
        job = spawn(train_cases, tmp_path / "2", [case], processes=2)
        if any(job.until(lambda job=job: None not in job.poll(), seconds=60).poll()):
            assert "reached the layer norm (BatchNorm1d), at " in job.output, case
            cases.remove(case)

    for case in cases:
        alone, together = (anyrank.load(tmp_path / str(processes) / str(case.seed)) for processes in (1, 2))
        assert (together.summary["processes"], together.summary["warnings"]) == (2, []), case
        assert largest_gap(alone.weights, together.weights) < 1e-9, case
        assert together.summary["val"] == pytest.approx(alone.summary["val"], abs=1e-9), case
