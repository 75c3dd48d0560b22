"""The warning for a classifier that ends at chance."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from anyrank.checks.hooks.scores import MAX_LABELS_READ, chance_warning
from anyrank.trainers import Recipe


class Samples:
    def __init__(self, make, count=1000):
        self.make = make
        self.count = count
        self.reads = 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


def recipe(val, **facts):
    return Recipe(model=nn.Identity(), train=[0], val=val, loss=lambda model, batch: batch, facts=facts)


@pytest.mark.parametrize("name", ["accuracy", "acc"])
@pytest.mark.parametrize(("accuracy", "warns"), [(0.0, True), (0.11, True), (0.15, False), (10.0, True), (90.0, False)])
def test_chance_follows_from_the_classes(name, accuracy, warns):
    val = Samples(None)
    warning = chance_warning(recipe(val, classes=list("abcdefghij")), {name: accuracy})
    assert ("--lr" in warning) if warns else (warning is None)
    assert val.reads == 0


@pytest.mark.parametrize(
    "val",
    [
        TensorDataset(torch.zeros(1000, 3), torch.arange(1000) % 2),
        Samples(lambda index: (0.5, np.int64(index % 2))),
        Samples(lambda index: {"image": 0.5, "label": index % 2}),
        Samples(lambda index: (0.5, torch.tensor([index % 2.0]))),
    ],
)
def test_chance_follows_from_the_labels(val):
    assert "no better than chance" in chance_warning(recipe(val), {"accuracy": 0.51})
    assert chance_warning(recipe(val), {"accuracy": 0.65}) is None


def test_always_answering_with_the_most_common_label_is_chance():
    val = Samples(lambda index: (0.5, int(index % 10 == 0)))
    assert chance_warning(recipe(val), {"accuracy": 0.9})
    assert chance_warning(recipe(val), {"accuracy": 0.98}) is None


@pytest.mark.parametrize(
    ("val", "scores"),
    [
        (None, {"accuracy": 0.0}),
        (Samples(lambda index: (0.5, index % 2), count=49), {"accuracy": 0.0}),
        (Samples(lambda index: (0.5, index % 2)), {"loss": 0.0}),
        (Samples(lambda index: (0.5, index % 2)), {"accuracy": math.nan}),
        (Samples(lambda index: (0.5, index % 2)), {"accuracy": None}),
        (Samples(lambda index: (0.5, 1)), {"accuracy": 1.0}),
        (Samples(lambda index: (0.5, index / 7)), {"accuracy": 0.0}),
        (Samples(lambda index: (0.5, torch.zeros(4, 4))), {"accuracy": 0.0}),
        (Samples(lambda index: 1 / 0), {"accuracy": 0.0}),
    ],
)
def test_it_is_silent_when_it_cannot_tell(val, scores):
    assert chance_warning(recipe(val), scores) is None


def test_it_reads_few_samples_and_leaves_the_generators_alone():
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(3)
        np.random.seed(3)
        random.seed(3)

    seed()
    expected = draw()
    seed()
    val = Samples(lambda index: (draw(), index % 2), count=10**6)
    assert chance_warning(recipe(val), {"accuracy": 0.5})
    assert draw() == expected
    assert val.reads == MAX_LABELS_READ
