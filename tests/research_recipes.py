"""Everyday research code, each as a recipe and, where its noise allows, as a plain PyTorch loop.

Each has 10 training samples in batches of 4, so the last batch leaves one of 3 ranks empty.
"""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils import data
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAUROC, MulticlassF1Score
from torchvision.transforms import v2

import anyrank
from anyrank import Mean, Recipe, Update

EPOCHS = 3
ORDER = [3, 9, 0, 4, 7, 1, 8, 2, 6, 5]


def samples(count=10, *shape):
    return data.TensorDataset(torch.randn(count, *(shape or [4])).double(), torch.arange(count) % 3)


def in_order(dataset):
    return data.DataLoader(dataset, batch_size=4, sampler=ORDER)


def mlp(*middle, outputs=3):
    return nn.Sequential(nn.Linear(4, 6, bias=False), *middle, nn.Tanh(), nn.Linear(6, outputs))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(parameters):
    return SGD(parameters, lr=0.1, momentum=0.5)


def classifier(**fields):
    defaults = {"model": mlp(), "train": in_order(samples()), "val": samples(7), "optimizer": sgd}
    return Recipe(**defaults | {"loss": cross_entropy} | fields)


def plain_loop(recipe, loss=cross_entropy, after_step=lambda step: None, after_epoch=lambda epoch: None, sgd=sgd):
    model = recipe.model.double()
    optimizer = sgd([parameter for parameter in model.parameters() if parameter.requires_grad])
    step = 0
    for epoch in range(EPOCHS):
        for holder in (recipe.train.sampler, recipe.train.dataset):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        for batch in recipe.train:
            optimizer.zero_grad()
            (loss(model, batch, step, epoch) if loss.__code__.co_argcount == 4 else loss(model, batch)).backward()
            optimizer.step()
            step += 1
            after_step(step)
        after_epoch(epoch)
    return model.state_dict()


# Losses


def ramps():
    def loss(model, batch, step, epoch, total_steps):
        return (
            cross_entropy(model, batch)
            + step / total_steps * model(batch[0]).square().mean()
            + epoch * model[0].weight.sum() / 50
        )

    def augment(batch, step):
        return batch[0] * (1 + step / 10), batch[1]

    def metrics(model, batch, step, epoch, total_steps):
        return {"step": step, "epoch": epoch, "total_steps": total_steps}

    return classifier(loss=loss, augment=augment, metrics=metrics)


def plain_ramps(recipe):
    return plain_loop(
        recipe, lambda model, batch, step, epoch: recipe.loss(model, recipe.augment(batch, step), step, epoch, 9)
    )


def noise_that_begins_late():
    def loss(model, batch, step):
        inputs = batch[0] + torch.randn_like(batch[0]) if step > 5 else batch[0]
        return F.cross_entropy(model(inputs), batch[1])

    return classifier(loss=loss)


def sentences(count):
    return [torch.randint(5, (1 + 3 * number % 7,)) for number in range(count)]


def pad(tokens):
    inputs = nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    labels = nn.utils.rnn.pad_sequence([(each + 1) % 5 for each in tokens], batch_first=True, padding_value=-100)
    return {"inputs": inputs, "labels": labels.masked_fill(inputs == 0, -100)}


CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 4.0, 2.0, 0.1], dtype=torch.float64)


def token_losses():
    def loss(model, batch):
        labels = batch.pop("labels")
        logits = model(batch["inputs"]).transpose(1, 2)
        counted = labels != -100
        plain = F.cross_entropy(logits, labels, reduction="none")
        weights = CLASS_WEIGHTS.to(logits)
        weighted = F.cross_entropy(logits, labels, weights, reduction="sum")
        confidence = logits.softmax(1).amax(1) * counted  # The count of the third Mean has a gradient.
        total = Mean(plain, counted) + np.float64(0.5) * Mean(weighted, weights[labels[counted]].sum())
        total -= Mean(plain * confidence, confidence) / 4
        total = model[0].weight.square().mean() + total
        return {"loss": total, "accuracy": Mean(logits.argmax(1) == labels, counted.sum())}

    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    train = data.DataLoader(sentences(10), batch_size=4, sampler=ORDER, collate_fn=pad)
    return classifier(model=model, train=train, val=sentences(7), loss=loss)


def plain_token_loss(model, batch):
    labels = batch["labels"]
    logits = model(batch["inputs"]).transpose(1, 2)
    confidence = logits.softmax(1).amax(1) * (labels != -100)
    confident = (F.cross_entropy(logits, labels, reduction="none") * confidence).sum() / confidence.sum()
    means = F.cross_entropy(logits, labels) + 0.5 * F.cross_entropy(logits, labels, CLASS_WEIGHTS) - confident / 4
    return means + model[0].weight.square().mean()


def plain_token_losses(recipe):
    return plain_loop(recipe, plain_token_loss)


def mean_for_a_rare_class():
    """The dry run's samples never reach the Mean."""

    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        is_rare = batch[2] == 1
        return losses + anyrank.Mean(losses[is_rare], is_rare.sum()) if is_rare.any() else losses

    train = data.TensorDataset(*samples().tensors, torch.tensor([0, 1, 0, 0, 0, 0, 0, 1, 0, 0]))
    return classifier(train=in_order(train), val=None, loss=loss)


def plain_mean_for_a_rare_class(recipe):
    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses.mean() + losses[batch[2] == 1].mean().nan_to_num()

    return plain_loop(recipe, loss)


def mix_with_the_last(batch):
    inputs, labels, names = batch
    return 0.7 * inputs + 0.3 * inputs.flip(0), labels, labels.flip(0), 0.7, names


def mixed_loss(model, batch):
    if len(batch) == 3:
        return cross_entropy(model, batch)
    inputs, first, second, share, names = batch
    assert [int(name) % 3 for name in names] == first.tolist()
    return share * F.cross_entropy(model(inputs), first) + (1 - share) * F.cross_entropy(model(inputs), second)


def mixing():
    named = [(*sample, str(number)) for number, sample in enumerate(samples())]
    return classifier(train=in_order(named), val=named[:7], augment=mix_with_the_last, loss=mixed_loss)


def plain_mixing(recipe):
    return plain_loop(recipe, lambda model, batch: mixed_loss(model, mix_with_the_last(batch)))


def images(**fields):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(36, 3))
    return classifier(model=model, train=in_order(samples(10, 1, 6, 6)), val=samples(7, 1, 6, 6), **fields)


def torchvision_mixup_and_cutmix():
    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(num_classes=3)])
    return images(augment=lambda batch: mix(*batch))


def mixup_now_and_then():
    def augment(batch):
        inputs, labels = batch[0] + 0.1 * torch.randn_like(batch[0]), F.one_hot(batch[1], 3).double()
        if random.random() > 0.4:
            return inputs, labels
        share, partners = np.random.beta(1, 1), torch.randperm(len(inputs))
        return inputs.lerp(inputs[partners], share), labels.lerp(labels[partners], share)

    return images(augment=augment)


# Several updates


class GAN(nn.Module):
    def __init__(self, norm, spectral):
        super().__init__()
        self.generator = mlp(norm(6), outputs=4)
        self.critic = nn.Sequential(spectral(nn.Linear(4, 6, bias=False)), norm(6), nn.Tanh(), nn.Linear(6, 1))


def critic_loss(model, batch, noise=lambda real: real.cos(), share=lambda real: real[:, :1].sigmoid()):
    real = batch[0]
    fake = model.generator(noise(real)).detach()
    between = real.lerp(fake, share(real)).requires_grad_()
    (gradient,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
    penalty = (gradient.norm(dim=1) - 1).square().mean()
    return {
        "loss": F.softplus(model.critic(fake)).mean() + F.softplus(-model.critic(real)).mean() + penalty,
        "gp": penalty,
    }


def generator_loss(model, batch, noise=lambda real: real.sin()):
    return F.softplus(-model.critic(model.generator(noise(batch[0])))).mean()


def falling(optimizer, steps):
    return lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)


def gan(norm=nn.Identity, spectral=spectral_norm, critic=critic_loss, generator=generator_loss):
    updates = [
        Update(name="d", loss=critic, parameters=lambda model: model.critic.parameters()),
        Update(
            name="g",
            loss=generator,
            parameters=lambda model: model.generator.parameters(),
            optimizer=lambda parameters: Adam(parameters, 0.01, eps=1e-4),
            schedule=falling,
            every=2,
        ),
    ]
    return classifier(model=GAN(norm, spectral), loss=None, updates=updates)


def plain_gan(recipe):
    model = recipe.model.double()
    critic_optimizer, generator_optimizer = (
        sgd(model.critic.parameters()),
        recipe.updates[1].optimizer(model.generator.parameters()),
    )
    scheduler = falling(generator_optimizer, 5)
    for step, batch in enumerate(list(recipe.train) * EPOCHS):
        critic_optimizer.zero_grad()
        critic_loss(model, batch)["loss"].backward()
        critic_optimizer.step()
        if step % 2 == 0:
            generator_optimizer.zero_grad()
            generator_loss(model, batch).backward()
            generator_optimizer.step()
            scheduler.step()
    return model.state_dict()


def gan_with_batch_norm():
    return gan(lambda width: nn.BatchNorm1d(width, eps=0.1), nn.utils.spectral_norm)


plain_gan_with_batch_norm = plain_gan


def gan_with_noise():
    def critic(model, batch):
        return critic_loss(model, batch, torch.randn_like, lambda real: torch.rand(len(real), 1))

    return gan(critic=critic, generator=lambda model, batch: generator_loss(model, batch, torch.randn_like))


def first_head(model, batch):
    return F.cross_entropy(model["first"](model["shared"](batch[0])), batch[1])


def second_head(model, batch):
    return model["second"](model["shared"](batch[0])).square().mean()


def updates_that_share_parameters():
    model = nn.ModuleDict({"shared": mlp(), "first": nn.Linear(3, 3), "second": nn.Linear(3, 1)})
    updates = [Update(name="first", loss=first_head), Update(name="second", loss=second_head)]
    return classifier(model=model, loss=None, updates=updates, optimizer=decaying)


def decaying(parameters):
    return SGD(parameters, lr=0.1, weight_decay=0.1)


def plain_updates_that_share_parameters(recipe):
    model = recipe.model.double()
    optimizers = [decaying(model.parameters()), decaying(model.parameters())]
    for batch in list(recipe.train) * EPOCHS:
        for loss, optimizer in zip((first_head, second_head), optimizers, strict=True):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model.state_dict()


# Samplers and streams


def weighted_sampler():
    sampler = data.WeightedRandomSampler(torch.arange(10.0), 14, generator=torch.Generator().manual_seed(5))
    return classifier(train=data.DataLoader(samples(), batch_size=4, sampler=sampler, drop_last=True))


def weighted_by_the_global_generator():
    sampler = data.WeightedRandomSampler(torch.arange(10.0), 18)
    return classifier(model=mlp(nn.Dropout()), train=data.DataLoader(samples(), batch_size=4, sampler=sampler))


class Curriculum(data.DistributedSampler):
    def __iter__(self):
        return iter(ORDER[self.rank : 6 + 4 * self.epoch : self.num_replicas])


def growing_distributed_sampler():
    dataset = samples()
    return classifier(train=data.DataLoader(dataset, batch_size=4, sampler=Curriculum(dataset, 1, 0)))


class Buckets:
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        order = self.rng.sample(range(10), 10)
        return iter([order[:5], order[5:7], order[7:]])


def batch_sampler():
    return classifier(train=data.DataLoader(samples(), batch_sampler=Buckets()))


class Shuffled(data.IterableDataset):
    """Its order depends on `set_epoch` and on a generator that runs on from pass to pass."""

    def __init__(self, count):
        self.samples = list(samples(count))
        self.rng = random.Random(2)
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shuffled = self.rng.sample(self.samples, len(self.samples))
        yield from shuffled[self.epoch :] + shuffled[: self.epoch]


class Listed(data.IterableDataset):
    def __init__(self, count):
        self.samples = list(samples(count))

    def __iter__(self):
        return iter(self.samples)


def stream():
    return classifier(train=data.DataLoader(Shuffled(10), batch_size=4), val=Listed(7))


class Endless(data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4) + np.random.rand(), random.randrange(3)


def endless_stream():
    return classifier(model=mlp(nn.Dropout()), train=Endless(), schedule="cosine")


plain_weighted_sampler = plain_growing_distributed_sampler = plain_batch_sampler = plain_stream = plain_loop


# Control


class FollowStudent:
    """BYOL's teacher. Its count of calls is a plain attribute."""

    def __init__(self):
        self.calls = 0

    def on_step_end(self, model, log):
        self.calls += 1
        for teacher, student in zip(model["teacher"].parameters(), model["student"].parameters(), strict=True):
            teacher.lerp_(student, 1 / (1 + self.calls))
        log("calls", self.calls)


class BestSoFar:
    def __init__(self):
        self.losses = []

    def on_validation_end(self, scores, log):
        self.losses.append(scores["loss"])
        log({"lowest": min(self.losses), "validations": len(self.losses)})

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def byol_loss(model, batch):
    return F.mse_loss(model["student"](batch[0]), model["teacher"](batch[0].flip(1)))


def byol():
    student = mlp()
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})
    return classifier(model=model, loss=byol_loss, callbacks=[FollowStudent(), BestSoFar()])


def plain_byol(recipe):
    follow = torch.no_grad()(lambda step: recipe.callbacks[0].on_step_end(recipe.model, lambda *logged: None))
    return plain_loop(recipe, byol_loss, after_step=follow)


class StopOnOneRank:
    def on_step_end(self, step, stop, is_main):
        if step == 7 and is_main:
            stop()


def stopped_by_a_callback():
    return classifier(callbacks=[StopOnOneRank()])


def averaged():
    return classifier(model=mlp(nn.BatchNorm1d(6)))


def impatient(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)


def plateau():
    return classifier(schedule=impatient)


def plain_plateau(recipe):
    optimizer = sgd(recipe.model.double().parameters())
    scheduler = impatient(optimizer)

    def after_step(step):
        if step % 2 == 0:
            scheduler.step(cross_entropy(recipe.model, recipe.val.tensors).item())

    return plain_loop(recipe, after_step=after_step, sgd=lambda parameters: optimizer)


def metric_objects():
    collection = MetricCollection({"auroc": MulticlassAUROC(3), "f1": MulticlassF1Score(3)})
    return classifier(metrics=collection, monitor="auroc", maximize=True)


def metric_objects_in_a_function():
    auroc = BinaryAUROC()

    def metrics(model, batch):
        logits = 3 * model(batch[0])[:, 0]  # Some lie in [0, 1], and would pass for probabilities by themselves.
        auroc.update(logits, batch[1] == 0)
        return {"auroc": auroc, "logit": logits}

    return classifier(metrics=metrics)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = mlp().requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(4, 1, bias=False), nn.Linear(1, 3, bias=False)

    def forward(self, inputs):
        return self.base(inputs) + self.lora_b(self.lora_a(inputs))


def lora():
    return classifier(model=LoRA())


# Each recipe, with the options that it needs.
RECIPES = {
    ramps: {},
    noise_that_begins_late: {},
    token_losses: {},
    mean_for_a_rare_class: {},
    mixing: {},
    torchvision_mixup_and_cutmix: {},
    mixup_now_and_then: {},
    gan: {},
    gan_with_batch_norm: {},
    gan_with_noise: {"ema": 0.5, "clip": 0.5},
    updates_that_share_parameters: {},
    weighted_sampler: {},
    weighted_by_the_global_generator: {"fold": "2/5"},
    growing_distributed_sampler: {},
    batch_sampler: {},
    stream: {},
    endless_stream: {"steps_per_epoch": 3, "batch_size": 4},
    byol: {},
    stopped_by_a_callback: {"val_every": 5},
    averaged: {"ema": 0.8},
    plateau: {"val_every": 2},
    metric_objects: {},
    metric_objects_in_a_function: {},
    lora: {},
}
WITH_BATCH_NORM = (gan_with_batch_norm, averaged)  # It sees one accumulation step at a time.
