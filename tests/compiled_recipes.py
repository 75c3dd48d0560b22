"""Recipes whose random draws have to be recognized inside compiled graphs."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import anyrank


def classifier(model, shape):
    data = TensorDataset(torch.randn(44, *shape), torch.arange(44) % 3)
    return anyrank.Recipe(model=model, train=data, loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


def mlp():
    """Its first mask is large enough for the kernels."""
    layers = [nn.Linear(4, 400), nn.Dropout(0.3), nn.Linear(400, 8), nn.Dropout(0.1), nn.Linear(8, 3)]
    return classifier(nn.Sequential(*layers), (4,))


def transformer():
    """All its dropout is inside torch.nn, and some of it has the batch on the second axis."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 80, batch_first=True), num_layers=2)
    return classifier(nn.Sequential(encoder, nn.Flatten(), nn.Linear(16 * 16, 3)), (16, 16))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.dropout = nn.Dropout1d(0.2)

    def forward(self, x):
        x = self.dropout(self.linear(x))
        torch._dynamo.graph_break()
        return F.dropout(x, 0.1, self.training)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Block()
        self.second = Block()
        self.rnn = nn.GRU(8, 8, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x) * (1 + torch.rand(()))  # One draw for the whole batch.
        x = self.second(x) + torch.randn_like(x.transpose(0, 1)).transpose(0, 1) * torch.rand(len(x), 1, 1)
        x = self.rnn(x)[0].mean(1)
        x = torch.distributions.Normal(x, 0.1).rsample()
        return self.head(F.dropout(x, 0.2, self.training) + F.gumbel_softmax(x))


def graph_breaks():
    """Its draws stand before and after graph breaks, between graphs, and in a class that is used twice."""
    return classifier(Noisy(), (4, 8))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 8)) for _ in range(2))
        self.layers = nn.ModuleList([nn.Dropout(0.1), nn.Linear(8, 3)])

    def forward(self, x):
        x = x[:, torch.randperm(8)] + torch.rand(()) * torch.rand_like(x)
        x = sum(head(x) for head in self.heads)
        return functools.reduce(lambda x, layer: layer(x), self.layers, x)


def functional_style():
    """Tracing changes its chains of calls, two of its draws share a line, and one takes no keys."""
    return classifier(Functional(), (8,))


def gradient_penalty():
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return F.cross_entropy(model(x), batch[1]) + slope.square().mean()

    return replace(mlp(), loss=loss)


def own_checkpoint():
    def loss(model, batch):
        return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])

    return replace(mlp(), loss=loss)
