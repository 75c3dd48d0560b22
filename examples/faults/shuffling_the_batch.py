"""Mixup in the loss, which sees only the samples of one process. `augment` gets the whole global batch."""

import torch
from toy import classifier, cross_entropy


def mix(batch):
    images, labels = batch
    partners = torch.randperm(len(images))  # fault: randomness
    return images.lerp(images[partners], 0.2), labels


def loss_that_mixes(model, batch):
    return cross_entropy(model, mix(batch))


def broken():
    return classifier(loss=loss_that_mixes)


def mended():
    return classifier(augment=mix)
