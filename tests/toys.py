"""Small things to train: the zoo at its smallest, and a toy recipe in which tests can plant faults."""

import os
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import snntorch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from anyrank import cli
from anyrank.trainers import Options, Recipe
from anyrank.trainers.trainer import Trainer
from anyrank.zoo import ZOO, ZooEntry

# Each has augmentation on, and 10 samples in batches of 4: the last is ragged, and leaves one of 3 ranks empty.
# An epoch has 3 steps. The Hebbian net changes phase after step 9.
SMALL_ZOO = {
    "uvae": "--size 40x72 --width 2 --latent 3 --occlusion 0.8 --epochs 7",
    "snn": "--time-steps 6 --threshold 0.15 --beta 0.9 --learn-beta --shift 2 --rotate 20 --erase 0.4 --epochs 7",
    "hebbian": "--hidden 12 --size 12 --transforms random-resized-crop flip --hebbian-epochs 3 --epochs 4",
    "barlow": "--size 18x20x17 --width 2 --projection 6 --target age sex --probe-every 2 --epochs 7 --warmup 2",
}
SMALL_DATA = {}  # each model's folder, once conftest.py has written it


def small(model):
    flags = ["--model", model, "--data", SMALL_DATA[model], *SMALL_ZOO[model].split(), "--batch-size", 4]
    return [str(flag) for flag in (*flags, "--log-every", 1)]


def zoo_with_quick(*quick):
    """The zoo's names as parameters of a test. All but those in `quick` are left to the slow suite."""
    return [pytest.param(model, marks=[] if model in quick else pytest.mark.slow) for model in SMALL_ZOO]


TOY = ["--model", "toy", "--batch-size", 4, "--log-every", 1]


def toy(change=None, **settings):
    """A hook that makes `--model toy` train `change(toy_recipe(), **settings)`."""
    return partial(_install_toy, change, settings)


def _install_toy(change, settings):
    ZOO["toy"] = ZooEntry("toys", Options)
    cli.build_recipe = lambda _options: change(toy_recipe(), **settings) if change else toy_recipe()


def toy_recipe():
    torch.manual_seed(1)
    inputs = torch.randn(32, 5)
    labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
    model = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    train, val, test = (TensorDataset(inputs[rows], labels[rows]) for rows in np.s_[:18, 18:27, 27:])
    return Recipe(model=model, train=train, val=val, test=test, loss=toy_loss)


def toy_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, reduction="none")


def rank():
    return int(os.environ.get("RANK", 0))


def during_step(step, action, *arguments, on_rank=0, after=toy()):  # noqa: B008
    """A hook that runs the hook `after`, and has one rank call `action(*arguments)` as it begins `step`."""
    return partial(_plant, step, partial(action, *arguments), on_rank, after)


def _plant(step, action, on_rank, after):
    if after:
        after()
    take_step = Trainer._train_batch

    def planted(trainer, batch):
        if trainer.progress.step + 1 == step and rank() == on_rank:
            action()
        take_step(trainer, batch)

    Trainer._train_batch = planted


class Noisy(Dataset):
    """Draws from all three global generators, as transforms do."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        inputs, label = self.dataset[index]
        return inputs + 0.1 * (torch.randn(5) + np.random.rand() + random.random()), label


def with_noisy_data(recipe):
    return replace(recipe, train=Noisy(recipe.train), val=Noisy(recipe.val))


def plain_snntorch(features, beta):
    def neurons():
        return snntorch.Leaky(beta, init_hidden=True)

    return nn.Sequential(
        *(nn.Conv2d(2, 12, 5), nn.MaxPool2d(2), neurons()),
        *(nn.Conv2d(12, 32, 5), nn.MaxPool2d(2), neurons()),
        *(nn.Flatten(), nn.Linear(features, 10), neurons()),
    )
