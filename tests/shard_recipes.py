"""Code that depends on how a batch is split, which --shards takes as it is, and state that escapes --shards."""

import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

from anyrank import CoupledLoss, Mean, Recipe

ORDER = [7 * number % 23 for number in range(23)]  # In batches of 10, the last has 3 samples and fills one shard.


def samples(count, *shape):
    return TensorDataset(torch.randn(count, *(shape or [8])), torch.arange(count) % 3)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def make(*middle, **fields):
    model = nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
    return Recipe(**{"model": model, "train": samples(23), "val": samples(13), "loss": cross_entropy} | fields)


def in_batch_loss(features):
    features = F.normalize(features.float() if features.element_size() < 4 else features)
    return (features @ features.T).logsumexp(1).mean()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True)
        self.head = spectral_norm(nn.Linear(8, 3))
        self.rare = nn.Linear(8, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(1)


def everything():
    """It has BatchNorm, attention dropout, `multinomial`, NumPy noise, mixup and an in-batch loss."""

    def loss(model, batch):
        images, labels = batch
        images = images + torch.as_tensor(np.random.normal(0, 0.1, images.shape)).to(images)
        images = images.lerp(images[torch.randperm(len(images))], random.random() / 4)
        features = model(images)
        logits = model.head(features).float()
        guesses = torch.multinomial(logits.softmax(1), 1)[:, 0]
        terms = {"loss": F.cross_entropy(logits, labels) + F.cross_entropy(logits, guesses) / 10}
        terms["loss"] = terms["loss"] + in_batch_loss(features) / 10
        if labels[0] == 2:
            terms["rare"] = model.rare(features).square().mean()
            terms["loss"] = terms["loss"] + terms["rare"]
        return terms

    return make(model=Everything(), train=samples(23, 2, 5, 5), val=samples(13, 2, 5, 5), loss=loss)


def like_ddp():
    """It draws no noise, so a plain loop over the shards can repeat it."""

    def loss(model, batch):
        return cross_entropy(model, batch) + in_batch_loss(model[0](batch[0]))

    train = DataLoader(samples(23), batch_size=10, sampler=ORDER)
    return make(nn.BatchNorm1d(8), train=train, loss=loss, optimizer=lambda weights: torch.optim.SGD(weights, 0.1))


def whole_batch_losses():
    """Neither a CoupledLoss nor a Mean depends on the shards."""

    def combine(model, whole):
        features, labels = whole
        return in_batch_loss(features) + Mean(features[labels == 0].square().sum(), (labels == 0).sum())

    return make(loss=CoupledLoss(embed=lambda model, batch: (model(batch[0]), batch[1]), combine=combine))


def mean_over_some_samples():
    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none", ignore_index=1)
        return Mean(losses.sum(), (batch[1] != 1).sum())

    return make(loss=loss)


class Remembering(nn.Module):
    """Its forward pass changes a parameter, and buffers of every kind, in training and in evaluation."""

    def __init__(self):
        super().__init__()
        self.center = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("lowest", torch.tensor(float("inf")))
        self.register_buffer("scale", torch.ones(8), persistent=False)
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.register_buffer("constant", torch.full((1,), 0.1).expand(8), persistent=False)

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.arange(len(x)).to(self.center) / 10
        self.calls += 1
        self.center.data.lerp_(x.detach().mean(0).to(self.center), 0.1)
        self.lowest = torch.minimum(self.lowest, x.detach().min())
        self.scale = 0.9 * self.scale + 0.1 * x.detach().abs().mean(0)
        self.distribution = torch.distributions.Normal(x.detach(), 1)  # It is another object each time, but harmless.
        offsets = self.table[: len(x), None] + self.constant + self.calls / 100 + self.lowest / 10
        return (x - self.center) / self.scale + offsets


class NoisySGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += torch.randn_like(parameter) / 100
        super().step()


def state_in_the_model():
    log = []

    def loss(model, batch):
        log.append(len(batch[0]))
        return cross_entropy(model, batch)

    return make(Remembering(), loss=loss, optimizer=lambda parameters: NoisySGD(parameters, 0.1))


class ChangingThroughData(nn.Module):
    def __init__(self):
        super().__init__()
        self.codebook = nn.Embedding(1, 8)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training and self.steps.add_(1) > 4:
            self.codebook.weight.data += x.detach().mean(0) / 10
        return x + self.codebook.weight


def parameters_that_the_forward_pass_changes():
    def loss(model, batch):
        model[0].weight.data.mul_(1 - batch[0].mean().square() / 10)  # Only the dry run can tell this.
        return cross_entropy(model, batch)

    return make(ChangingThroughData(), loss=loss)


SOUND = [
    *(everything, like_ddp, whole_batch_losses, mean_over_some_samples, state_in_the_model),
    parameters_that_the_forward_pass_changes,
]


# In these, state escapes the shards.


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1  # at: counter_in_a_module
        return x * 2 if self.calls > 1000 else x


def counter_in_a_module():
    return make(Counting())


def counter_in_a_closure():
    state = {"calls": 0}

    def loss(model, batch):
        state["calls"] += 1
        return cross_entropy(model, batch) * min(1, state["calls"] / 100)  # at: counter_in_a_closure

    return make(loss=loss)


def counter_in_an_iterator():
    calls = itertools.count(1)
    return make(loss=lambda model, batch: cross_entropy(model, batch) / next(calls))  # at: counter_in_an_iterator


def own_generator():
    generator = np.random.default_rng(0)

    def loss(model, batch):
        inputs = batch[0] * generator.uniform()  # at: own_generator
        return cross_entropy(model, (inputs, batch[1]))

    return make(loss=loss)


class Recurrent(nn.Module):
    previous = 0

    def forward(self, x):
        result = x + self.previous
        self.previous = x.detach().mean(0)  # at: tensor_in_an_attribute
        return result


def tensor_in_an_attribute():
    return make(Recurrent())


class LateCodebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(8))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training and self.steps.add_(1) > 4:
            with torch.no_grad():
                self.codes += x.mean(0)  # at: parameter_that_changes_late
        return x


def parameter_that_changes_late():
    return make(LateCodebook())


ESCAPING = [
    *(counter_in_a_module, counter_in_a_closure, counter_in_an_iterator, own_generator, tensor_in_an_attribute),
    parameter_that_changes_late,
]


def own_collective():
    def loss(model, batch):
        mean = batch[0].mean()
        if dist.is_initialized():
            dist.all_reduce(mean)
        return cross_entropy(model, (batch[0] - mean, batch[1]))

    return make(loss=loss)
