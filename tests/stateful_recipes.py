"""Recipes whose forward pass changes something outside of the model's buffers. A retry has to put all of it back."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from own_recipes import mean_loss, mlp, samples, simple
from torch import nn

import anyrank


def momentum_encoder():
    """As MoCo is written, the loss changes a teacher and a large queue through `.data`."""
    model = nn.ModuleDict({"student": mlp(nn.Dropout(0.2))})
    model["teacher"] = copy.deepcopy(model.student).requires_grad_(False)
    model.register_buffer("queue", torch.randn(2**14, 3))
    history = {"calls": 0}

    def loss(model, batch):
        if model.training:
            history["calls"] += 1
            for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
                teacher.data.lerp_(student.data, 0.5 / history["calls"])
        queries, keys = model.student(batch[0]), model.teacher(batch[0])
        result = (queries @ model.queue[:16].clone().T).logsumexp(1) - (queries * keys).sum(1)
        if model.training:
            model.queue.data.copy_(torch.cat([keys, model.queue[: -len(keys)]]))
        return result

    return simple(model, loss=loss)


def large_containers():
    averages, counts, history = np.ones(50_000), dict.fromkeys(range(2000), 1), [1.0] * 2000
    weights = np.array([1.0, 2.0, 0.5])
    weights.flags.writeable = False  # As pandas gives them.

    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none") * torch.tensor(weights)[batch[1]]
        if model.training:
            averages[0] += losses.mean().item()
            counts[0] += 1
            history[0] += 1
        return losses * averages[0] / counts[0] / history[0]

    return simple(loss=loss)


def state_that_appears_late():
    model = mlp()
    model.meter = SimpleNamespace(calls=0)
    state = {}

    class NewMeter:
        def on_step_end(self):
            model.meter = SimpleNamespace(calls=0)

    def loss(model, batch, step):
        logits = model(batch[0])
        model.meter.calls += model.training
        if model.training and step >= 4:
            state.setdefault("centre", logits.new_zeros(3)).lerp_(logits.detach().mean(0), 0.5)
        return F.cross_entropy(logits - state.get("centre", 0), batch[1]) / (1 + model.meter.calls)

    return simple(model, loss=loss, callbacks=[NewMeter()])


def temporary_hook():
    def loss(model, batch):
        handle = model[0].register_forward_hook(lambda _layer, _inputs, output: 2 * output)
        result = mean_loss(model, batch)
        handle.remove()
        return result

    return simple(loss=loss)


class KeepsItsAttention(nn.Linear):
    def forward(self, x):
        self.attention = super().forward(x).softmax(1)
        return x * self.attention


def kept_activations():
    return simple(mlp(KeepsItsAttention(6, 6), KeepsItsAttention(6, 6)))


def carried_activations():
    def loss(model, batch):
        logits = model(batch[0])
        before = getattr(model, "before", logits).detach()
        if model.training:
            model.before = logits
        return F.cross_entropy(logits, batch[1]) + (logits.mean() - before.mean()).square()

    return simple(loss=loss)


def adaptive_augmentation():
    """The critic's update changes how strongly the next batch is augmented."""
    model = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    model.register_buffer("strength", torch.tensor(0.1))

    def augment(batch):
        return [batch[0] + model.strength * torch.randn_like(batch[0])]

    def critic_loss(model, batch):
        model.strength += 0.05 * model.training
        return F.softplus(-model.critic(batch[0])) + F.softplus(model.critic(model.generator(batch[0])))

    def generator_loss(model, batch):
        return F.softplus(-model.critic(model.generator(batch[0])))

    updates = [
        anyrank.Update(name="d", loss=critic_loss, parameters=lambda model: model.critic.parameters()),
        anyrank.Update(name="g", loss=generator_loss, parameters=lambda model: model.generator.parameters()),
    ]
    return anyrank.Recipe(model=model, train=samples(4), updates=updates, augment=augment)


def stream_that_is_passed_on():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.rand(4, dtype=torch.float64), number % 3) for number in range(10))

    def loss(model, batch):
        return F.cross_entropy(model(torch.stack([row.sub_(0.5) for row in batch[0]])), batch[1])

    def collate(pairs):
        return [row for row, _ in pairs], torch.tensor([label for _, label in pairs])

    return anyrank.Recipe(model=mlp(), train=Rows(), loss=loss, collate=collate)


ALL = [
    *(momentum_encoder, large_containers, state_that_appears_late, temporary_hook, kept_activations),
    *(carried_activations, adaptive_augmentation, stream_that_is_passed_on),
]
