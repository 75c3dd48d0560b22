"""A Dice loss over the whole batch, which adds up its sums with a collective of its own."""

import torch.distributed as dist
import torch.nn.functional as F
from toy import classifier

import anyrank


def overlap_and_size(model, batch):
    predicted = model(batch[0]).softmax(1)
    wanted = F.one_hot(batch[1], 3)
    return predicted * wanted, predicted + wanted


def dice_over_the_ranks(model, batch):
    sums = [rows.sum(0) for rows in overlap_and_size(model, batch)]
    if dist.is_initialized():
        for total in sums:
            dist.all_reduce(total)  # fault: collective
    overlap, size = sums
    return 1 - (2 * overlap / size).mean()


def dice(model, rows):
    overlap, size = rows
    return 1 - (2 * overlap.sum(0) / size.sum(0)).mean()


def broken():
    return classifier(loss=dice_over_the_ranks)


def mended():
    return classifier(loss=anyrank.CoupledLoss(embed=overlap_and_size, combine=dice))
