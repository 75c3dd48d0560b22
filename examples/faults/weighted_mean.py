"""A mean that is weighted by class, and so is not the mean of the processes' means."""

import torch.nn.functional as F
from toy import classifier

import anyrank


def weighted_mean(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1], logits.new_tensor([1, 2, 9]))  # fault: coupling


def weighted(model, batch):
    logits = model(batch[0])
    weight = logits.new_tensor([1, 2, 9])
    losses = F.cross_entropy(logits, batch[1], weight, reduction="none")
    return anyrank.Mean(losses.sum(), weight[batch[1]].sum())


def broken():
    return classifier(loss=weighted_mean)


def mended():
    return classifier(loss=weighted)
