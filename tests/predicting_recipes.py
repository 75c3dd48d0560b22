"""Recipes with a `predict`, as users write them."""

import torch
from own_recipes import mlp, simple
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import anyrank


class Named(list):
    def sample_name(self, index):
        return f"case-{index}"


def classify(model, batch):
    logits = model(batch[0])
    return {"logits": logits, "class": ["abc"[index] for index in logits.argmax(1)]}


def classifier(predict=classify):
    """Its validation loss rises, so that its best weights are not its last."""
    inputs = torch.rand(10, 4)
    return simple(
        mlp(nn.BatchNorm1d(6), nn.Dropout(0.5)),
        train=[(row, 0) for row in inputs],
        val=Named((row, 1) for row in inputs[:7]),
        augment=lambda batch: (batch[0] + 0.1, batch[1]),
        predict=predict,
    )


def logits_only():
    return classifier(lambda model, batch: model(batch[0]))


def with_data(data="3"):
    return simple(val=None, train=(torch.rand(int(data), 4), torch.zeros(int(data)).long()), predict=classify)


def pad(rows):
    tokens = pad_sequence(rows, batch_first=True)
    return {"labels": tokens, "tokens": tokens, "mask": tokens > 0}


def tagger(trimmed=False):
    def predict(model, batch):
        scores = model(batch["tokens"]) * batch["mask"][..., None]
        if trimmed:
            return [row[mask] for row, mask in zip(scores, batch["mask"], strict=True)]
        return {"scores": scores}

    texts = [torch.randint(1, 9, [length]) for length in range(2, 14)]
    return anyrank.Recipe(
        model=nn.Embedding(9, 3),
        train=texts,
        collate=pad,
        loss=lambda model, batch: (model(batch["tokens"]).square().sum(2) * batch["mask"]).sum(1),
        predict=predict,
    )
