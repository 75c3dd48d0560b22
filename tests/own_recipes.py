"""Recipes as users write them. Each has 10 samples, so that batches of 4 leave one of 3 ranks empty."""

import random

import snntorch
import torch
import torch.nn.functional as F
from snntorch import functional as SF
from snntorch import spikegen, utils
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision.transforms import v2

import anyrank
from anyrank import CoupledLoss, LocalRule, Phase, Recipe


def samples(*shape, count=10):
    return TensorDataset(torch.rand(count, *shape), torch.arange(count) % 3)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6, bias=False), *middle, nn.Tanh(), nn.Linear(6, 3))


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def simple(model=None, shape=(4,), **more):
    parts = {"train": samples(*shape), "val": samples(*shape, count=7), "loss": mean_loss}
    return Recipe(model=model or mlp(), **parts | more)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(2, 4)

    def encode(self, x):
        return self.encoder(x.view(x.size(0), -1)).chunk(2, dim=1)

    def loss(self, batch):
        mean, log_var = self.encode(batch[0])
        z = mean + torch.randn_like(mean) * (log_var / 2).exp()
        z = torch.distributions.Normal(z, 0.1).rsample()
        error = F.mse_loss(self.decoder(z), batch[0].view(-1, 4), reduction="none")
        kl = (mean.square() + log_var.exp() - log_var - 1).sum(1).mean() / 2
        return {"loss": error + kl, "error": error, "kl": kl, "constant": 2}


def several_methods_and_terms():
    model = VAE()
    return simple(model, (2, 2), loss=model.loss)


def nested_batches():
    data = [((torch.rand(4), {"b": torch.rand(4), "name": f"sample {n}"}), n % 3) for n in range(10)]

    def loss(model, batch):
        (a, rest), labels = batch
        return F.cross_entropy(model(a * rest["b"]), labels, reduction="none")

    def metrics(model, batch):
        return {"accuracy": model(batch[0][0]).argmax(1) == batch[1]}

    return Recipe(model=mlp(), train=data, val=data[:5], loss=loss, metrics=metrics, monitor="accuracy", maximize=True)


def padded_transformer():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)])
    data = [{"tokens": torch.randint(1, 9, (n + 1,)), "label": n % 3} for n in range(10)]

    def collate(items):
        tokens = pad_sequence([item["tokens"] for item in items], batch_first=True)
        return {"tokens": tokens, "labels": torch.tensor([item["label"] for item in items])}

    def loss(model, batch):
        states = model[1](model[0](batch["tokens"]), src_key_padding_mask=batch["tokens"] == 0)
        return F.cross_entropy(states[:, 0], batch["labels"])

    return Recipe(model=model, train=data, val=data, loss=loss, collate=collate)


def frozen_and_unused():
    model = mlp()
    model[0].requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(2))
    return simple(model)


def spiking(reset=True):
    def neurons(kind, *decays, **more):
        return kind(*decays, threshold=0.2, init_hidden=True, **more)

    layers = [nn.Linear(4, 6), neurons(snntorch.Leaky, 0.9), nn.Linear(6, 3)]
    net = nn.Sequential(*layers, neurons(snntorch.Synaptic, 0.8, 0.9, output=True))

    def loss(net, batch):
        if reset:
            utils.reset(net)
        spikes = torch.stack([net(step)[0] for step in spikegen.rate(batch[0], num_steps=6)])
        return {"loss": SF.mse_count_loss()(spikes, batch[1]), "rate": spikes.mean()}

    return simple(net, loss=loss)


def spiking_without_reset():
    return spiking(reset=False)


def own_optimizer():
    def optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[-1].parameters()}]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    return simple(optimizer=optimizer, schedule=lambda optimizer, epochs: lr_scheduler.StepLR(optimizer, 1, 0.5))


def one_cycle():
    def schedule(optimizer, steps):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)

    model = mlp()
    return simple(model, optimizer=torch.optim.RMSprop(model.parameters()), schedule=schedule)


def views(model, batch):
    return {"views": (model(batch[0]), model(batch[0].flip(1))), "labels": batch[1]}


def contrast(model, whole):
    first, second = whole["views"]
    similarity = first @ second.T * model.temperature
    alike = (whole["labels"][:, None] == whole["labels"]).to(first.dtype)
    return {"loss": F.cross_entropy(similarity, alike), "spread": first.std(0).mean()}


def coupled(*middle):
    model = mlp(*middle)
    model.temperature = nn.Parameter(torch.tensor(2.0))
    return simple(model, loss=CoupledLoss(embed=views, combine=contrast), optimizer=torch.optim.SGD)


def coupled_with_dropout_and_batch_norm():
    return coupled(nn.BatchNorm1d(6), nn.Dropout(0.3))


def phases():
    def oja(model, batch):
        y = model[0](batch[0])
        return {"change": y.T @ batch[0] - y.square().sum(0)[:, None] * model[0].weight}

    rule = LocalRule(statistics=oja, change=lambda model, sums, count: {"0.weight": sums["change"] / count})
    head = Phase(name="head", loss=mean_loss, parameters=lambda model: model[-1].parameters())
    everything = Phase(name="all", loss=mean_loss, epochs=1, lr=0.01)
    return simple(loss=None, phases=[Phase(name="oja", rule=rule, epochs=1), head, everything])


def augmented():
    flip = v2.RandomHorizontalFlip()

    def augment(batch, keys):
        images = flip(batch[0]) + 0.1 * anyrank.randn(keys, batch[0].shape[1:])
        if random.random() < 0.5:
            factors = torch.rand(len(images), 1, 1, 1) + torch.randint(2, images.shape)
            images = images * factors.to(images.device)
        return images.float(), batch[1]

    return simple(nn.Sequential(nn.Flatten(), *mlp()), (1, 2, 2), augment=augment)


def wrapped():
    data = samples(4, count=20)
    train = DataLoader(data, 4, sampler=SubsetRandomSampler(range(10)), collate_fn=torch.utils.data.default_collate)
    return simple(nn.DataParallel(mlp(nn.SyncBatchNorm(6))), train=train, val=DataLoader(data, 64))


class WithConstant(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mixing = nn.LazyLinear(3), torch.rand(4, 4)

    def forward(self, x):
        return self.layer(x @ self.mixing + torch.zeros(4))


def lazy_and_written_for_float32():
    return simple(WithConstant())


def recurrent_with_time_first():
    def loss(model, batch):
        states, _ = model(F.dropout(batch[0].transpose(0, 1), 0.2, model.training))
        return F.cross_entropy(F.gumbel_softmax(states[-1]), batch[1])

    return simple(nn.GRU(4, 3, num_layers=2, dropout=0.3), (2, 4), loss=loss)


def views_and_time_folded_into_the_batch():
    def loss(model, batch):
        steps = torch.cat([batch[0], batch[0].flip(1), -batch[0]])
        return F.cross_entropy(model(steps).unflatten(0, (3, -1)).sum(0), batch[1])

    inputs, labels = samples(4).tensors
    return simple(mlp(nn.Dropout()), train=(inputs.double().numpy(), labels.numpy()), loss=loss)


def sparse_gradients():
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 3))
    words = TensorDataset(torch.randint(9, (10, 2)), torch.arange(10) % 3)
    return simple(model, train=words, val=words, optimizer=lambda own: torch.optim.SGD(own, 0.1, momentum=0.9))


SOUND = [
    sparse_gradients,
    views_and_time_folded_into_the_batch,
    *(several_methods_and_terms, nested_batches, padded_transformer, frozen_and_unused, spiking),
    *(spiking_without_reset, own_optimizer, one_cycle, coupled, coupled_with_dropout_and_batch_norm, phases),
    *(augmented, wrapped, lazy_and_written_for_float32, recurrent_with_time_first),
]
