"""Losses as people write them for one GPU, whose samples depend on each other. Each function returns a `Case`."""

import copy
import random
from typing import Any, NamedTuple

import numpy as np
import snntorch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

import anyrank

SAMPLES = 26  # In batches of 12, the last has 2 samples, and leaves one of three ranks without any.
BATCH_SIZE = 12
RARE = 23  # No dry run meets this sample.


class Case(NamedTuple):
    model: nn.Module
    data: Any
    loss: Any
    collate: Any = None
    metrics: Any = None
    is_global: bool = True  # Whether it has to run on the global batch.
    rows_per_sample: int | None = 1  # In a call of the encoder. With None, the encoder cannot be split.


class CountingRows(torch.autograd.Function):
    """Notes how many rows are backpropagated at a time. The list lies where anyrank cannot take it for state."""

    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        vars(torch).setdefault("rows_seen", []).append(len(gradient))
        return gradient


class Encoder(nn.Sequential):
    def __init__(self, *middle, outputs=4):
        super().__init__(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, outputs))

    def forward(self, x):
        return CountingRows.apply(super().forward(x))


def features():
    return torch.randn(SAMPLES, 6)


def labelled():
    return TensorDataset(features(), torch.randint(4, (SAMPLES,)))


def two_views():
    first = features()
    return TensorDataset(first, first + 0.5 * features())


def contrast(first, second, temperature=0.2):
    similarity = F.normalize(first) @ F.normalize(second).T / temperature
    return F.cross_entropy(similarity, torch.arange(len(first), device=first.device))


def texts():
    tokens = torch.randint(10, (SAMPLES, 9))
    is_padding = torch.arange(9) >= torch.randint(2, 10, (SAMPLES, 1))
    return TensorDataset(tokens, tokens.masked_fill(is_padding, -100))


# These keep the plain step.


def ignored_labels():
    def loss(model, batch):
        logits = model[1](model[0](batch[0]))
        tokens = cross_entropy(logits.transpose(1, 2), batch[1], label_smoothing=0.1)
        return {"loss": tokens + 0.1 * logits.square().mean(), "tokens": tokens.detach()}

    return Case(nn.Sequential(nn.Embedding(10, 6), Encoder(outputs=10)), texts(), loss, is_global=False)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **dropouts)
    own_loss = lambda model, batch: model(batch[0], labels=batch[1]).loss  # noqa: E731
    return Case(GPT2LMHeadModel(config), texts(), own_loss, is_global=False, rows_per_sample=None)


def class_weights():
    model = Encoder()
    model.register_buffer("weights", torch.tensor([1.0, 15.0, 3.0, 0.5]))

    def loss(model, batch):
        return F.nll_loss(model(batch[0]).log_softmax(1), batch[1], model.weights)

    return Case(model, labelled(), loss, is_global=False)


def rare_ignored_label():
    data = labelled()
    data.tensors[1][RARE] = -100
    return Case(Encoder(), data, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), is_global=False)


def summed():
    def loss(model, batch):
        errors = (model(batch[0]) - batch[0]).square()
        return {"loss": 0.1 * errors.sum(), "mean": errors.mean()}

    return Case(Encoder(outputs=6), TensorDataset(features()), loss, is_global=False)


def counted_by_hand():
    """The mean is multiplied by its count again, so it must keep that count."""

    def loss(model, batch):
        tokens = (batch[1] != -100).sum()
        return 0.02 * F.cross_entropy(model[1](model[0](batch[0])).transpose(1, 2), batch[1]) * tokens

    return Case(nn.Sequential(nn.Embedding(10, 6), Encoder(outputs=10)), texts(), loss, is_global=False)


def steady_state():
    """Spectral norm and a counter change once for each batch, however it is cut."""
    model = Encoder(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    model.calls = 0

    def loss(model, batch):
        model.calls += model.training
        return F.cross_entropy(model(batch[0]) * (1 + model.calls / 10), batch[1])

    return Case(model, labelled(), loss, is_global=False)


def psnr():
    """The loss is separable, and a score is not."""

    def loss(model, batch):
        return (model(batch[0]) - batch[0]).square().mean(1)

    def metrics(model, batch):
        return {"psnr": -10 * loss(model, batch).mean().log10()}

    return Case(Encoder(outputs=6), TensorDataset(features()), loss, metrics=metrics, is_global=False)


# These run on the global batch.


def info_nce():
    model = nn.ModuleDict({"encoder": Encoder()})
    model.temperature = nn.Parameter(torch.tensor(0.5))
    return Case(model, two_views(), lambda model, batch: contrast(*map(model.encoder, batch), model.temperature))


def concatenated_views():
    return Case(
        Encoder(), two_views(), lambda m, batch: contrast(*m(torch.cat(list(batch))).chunk(2)), rows_per_sample=2
    )


def batch_dice():
    def loss(model, batch):
        predicted = model(batch[0]).sigmoid()
        return 1 - (2 * (predicted * batch[1]).sum() + 1) / (predicted.sum() + batch[1].sum() + 1)

    return Case(Encoder(outputs=6), TensorDataset(features(), (features() > 0.5).double()), loss)


def ranking():
    def loss(model, batch):
        scores = model(batch[0])[:, 0]
        is_better = batch[1][:, None] > batch[1]
        return (F.softplus(scores - scores[:, None]) * is_better).sum() / is_better.sum().clamp(min=1)

    return Case(Encoder(), labelled(), loss)


def survival():
    def loss(model, batch):
        risks = model(batch[0])[:, 0][batch[1].argsort(descending=True)]
        return (risks.logcumsumexp(0) - risks).mean()

    return Case(Encoder(), TensorDataset(features(), torch.rand(SAMPLES)), loss)


class Quantizer(nn.Module):
    def __init__(self, first_update=0):
        super().__init__()
        self.first_update = first_update
        self.register_buffer("codes", torch.randn(5, 4) / 3)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, latents):
        chosen = F.one_hot(torch.cdist(latents, self.codes).argmin(1), 5).to(latents.dtype)
        quantized = chosen @ self.codes
        if self.training and self.calls.add_(1) > self.first_update:
            sums, counts = chosen.T @ latents.detach(), chosen.sum(0)
            if dist.is_initialized():  # As libraries for vector quantization do.
                dist.all_reduce(counts)
                dist.all_reduce(sums)
                sums /= dist.get_world_size()
            self.codes.data.lerp_(sums / (counts[:, None] + 1), 0.3)
        return latents + (quantized - latents).detach(), F.mse_loss(latents, quantized)


class VQVAE(nn.Module):
    def __init__(self, first_update=0):
        super().__init__()
        self.encoder = Encoder()
        self.quantizer = Quantizer(first_update)
        self.decoder = nn.Linear(4, 6)

    def forward(self, x):
        quantized, commitment = self.quantizer(self.encoder(x))
        return F.mse_loss(self.decoder(quantized), x) + commitment


def codebook():
    return Case(VQVAE(), TensorDataset(features()), lambda model, batch: model(batch[0]))


def running_centre():
    model = nn.ModuleDict({"student": Encoder()})
    model["teacher"] = copy.deepcopy(model.student).requires_grad_(False)
    model.register_buffer("centre", torch.zeros(4))

    def loss(model, batch):
        with torch.no_grad():
            for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
                teacher.lerp_(student, 0.1 * model.training)
            targets = model.teacher(batch[1])
        result = F.cross_entropy(model.student(batch[0]), ((targets - model.centre) * 5).softmax(1))
        if model.training:
            model.centre = 0.5 * model.centre + 0.5 * targets.mean(0)
        return result

    return Case(model, two_views(), loss)


def queue():
    """It lies in a closure, and in no state dict."""
    negatives = []

    def loss(model, batch):
        first, second = map(model, batch)
        logits = torch.cat([(first * second).sum(1, keepdim=True), *(first @ each.T for each in negatives[-2:])], 1)
        if model.training:
            negatives.append(second.detach())
        return (first - second).square().mean(1) - logits.log_softmax(1)[:, 0]

    return Case(Encoder(), two_views(), loss)


class Experts(nn.Module):
    """The balancing term leaves by a side door."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.router = nn.Linear(4, 2)
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        signs = x[:, :2].sign()
        x = self.encoder(x)
        shares = (self.router(x) + 3 * signs).softmax(1)
        chosen = shares.argmax(1)
        self.balance = (F.one_hot(chosen, 2).to(x.dtype).mean(0) * shares.mean(0)).sum()
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            output[chosen == number] = expert(x[chosen == number]) * shares[chosen == number, number, None]
        return output


def load_balancing():
    return Case(Experts(), labelled(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]) + model.balance)


def hooked_features():
    model = nn.Sequential(Encoder(), nn.Linear(4, 4))
    taken = {}
    model[0].register_forward_hook(lambda _module, _inputs, output: taken.update(features=output))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + taken["features"].T.cov().square().sum()

    return Case(model, labelled(), loss)


def multinomial():
    def loss(model, batch):
        logits = model(batch[0])
        actions = torch.multinomial(logits.softmax(1).cpu(), 1)[:, 0].to(logits.device)
        return F.cross_entropy(logits, actions, reduction="none") * (actions == batch[1])

    return Case(Encoder(), labelled(), loss)


def numpy_noise():
    def loss(model, batch):
        noise = torch.as_tensor(np.random.randn(*batch[0].shape), device=batch[0].device)
        return F.cross_entropy(model(batch[0] + 1e-6 * noise), batch[1])

    return Case(Encoder(), labelled(), loss)


def own_generator():
    generator = np.random.default_rng(0)

    def loss(model, batch):
        noise = generator.normal(size=batch[0].shape) if model.training else 0
        return F.cross_entropy(model(batch[0] + torch.as_tensor(noise, device=batch[0].device)), batch[1])

    return Case(Encoder(), labelled(), loss)


def mixup_in_the_loss():
    def loss(model, batch):
        inputs, labels = batch
        share = np.random.beta(1, 1)
        others = torch.randperm(len(inputs))
        logits = model(share * inputs + (1 - share) * inputs[others])
        return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[others])

    return Case(Encoder(), labelled(), loss)


def mixup_in_the_collate():
    def collate(samples):
        inputs, labels = default_collate(samples)
        share = random.random() if random.random() < 0.5 else 1
        targets = F.one_hot(labels, 4).double()
        return share * inputs + (1 - share) * inputs.roll(1, 0), share * targets + (1 - share) * targets.roll(1, 0)

    return Case(Encoder(), labelled(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), collate)


def unmasked_padding():
    sequences = [torch.randn(2 + number % 5, 6) for number in range(SAMPLES)]

    def collate(samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    return Case(Encoder(), sequences, lambda model, batch: model(batch).mean(1).square().sum(1), collate)


def gradient_penalty():
    def loss(model, batch):
        with torch.enable_grad():
            inputs = batch[0].clone().requires_grad_()
            outputs = model(inputs)
            (slopes,) = grad(outputs.std(0).sum(), inputs, create_graph=True)
        return contrast(outputs, model(batch[1])) + slopes.square().sum()

    return Case(Encoder(), two_views(), loss)


def weighted_by_gradients():
    """As in VQGAN, a term's weight comes from the gradient of a parameter."""

    def loss(model, batch):
        with torch.enable_grad():
            result = contrast(*map(model, batch))
            (slopes,) = torch.autograd.grad(result, model[-1].weight, retain_graph=True)
        return result / (1 + slopes.norm())

    return Case(Encoder(), two_views(), loss)


def gradient_normalized_by_a_hook():
    def loss(model, batch):
        logits = model(batch[0])
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
        return F.cross_entropy(logits, batch[1])

    return Case(Encoder(), labelled(), loss, rows_per_sample=None)


def fixed_batch_size():
    """No dry run can get through it."""

    def loss(model, batch):
        assert len(batch[0]) in (BATCH_SIZE, SAMPLES % BATCH_SIZE)
        return contrast(*map(model, batch))

    return Case(Encoder(), two_views(), loss)


class Sequences(nn.Module):
    """Time comes first, the mask has the batch's length by chance, and the result is a distribution."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 6)
        self.encoder = Encoder()

    def forward(self, x, mixing):
        outputs, _ = self.rnn(torch.einsum("st,tbf->sbf", mixing, x))
        return torch.distributions.Normal(self.encoder(outputs[-1]), 1)


def awkward_arguments():
    def loss(model, batch):
        mixing = torch.ones(BATCH_SIZE, BATCH_SIZE, device=batch[0].device, dtype=batch[0].dtype).tril() / 4
        return model(batch[0].transpose(0, 1), mixing=mixing).mean.std(0).sum()

    return Case(Sequences(), TensorDataset(torch.randn(SAMPLES, BATCH_SIZE, 6)), loss)


def membranes():
    model = nn.Sequential(Encoder(), snntorch.Leaky(0.9, threshold=0.2, init_hidden=True, output=True))
    model[1].spike_grad = lambda x: (x > 0).to(x.dtype) + (x - x.detach())

    def loss(model, batch):
        model[1].reset_mem()
        return sum(model(batch[0])[1] for _ in range(3)).var(0).mean() / 10

    return Case(model, TensorDataset(features()), loss)


def own_checkpoint():
    def loss(model, batch):
        return checkpoint(lambda *views: contrast(*map(model, views)), *batch, use_reentrant=False)

    return Case(Encoder(), two_views(), loss)


def batch_norm():
    model = Encoder(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8, eps=0.1))
    return Case(model, two_views(), gradient_penalty().loss)


# These couple their samples only later, or rarely.


def late_codebook():
    return Case(VQVAE(first_update=3), TensorDataset(features()), lambda model, batch: model(batch[0]))


def late_term():
    model = Encoder()
    model.calls = 0

    def loss(model, batch):
        model.calls += model.training
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + (logits.std(0).sum() if model.calls > 3 else 0)

    return Case(model, labelled(), loss)


def late_penalty():
    """It treats each sample alone, but takes gradients in a step that no dry run sees."""

    def loss(model, batch):
        inputs = batch[0].requires_grad_(model.training)
        logits = model(inputs)
        result = F.cross_entropy(logits, batch[1], reduction="none")
        if model.training and batch[2].any():
            (slopes,) = torch.autograd.grad(logits.sum(), inputs, create_graph=True)
            result = result + batch[2] * slopes.square().sum(1)
        return result

    return Case(Encoder(), TensorDataset(*labelled().tensors, torch.arange(SAMPLES) == RARE), loss, is_global=False)


def rare_mean():
    def loss(model, batch):
        logits = model(batch[0])
        result = F.cross_entropy(logits, batch[1])
        return result + logits[batch[2]].square().mean() if batch[2].any() else result

    return Case(Encoder(), TensorDataset(*labelled().tensors, torch.arange(SAMPLES) == RARE), loss)


class LateCentring(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        x = self.encoder(x)
        return x - x.mean(0) / 2 if self.calls.add_(self.training) > 6 else x


def late_coupling_in_a_split_call():
    return Case(LateCentring(), two_views(), lambda model, batch: contrast(*map(model, batch)))


# These draw dropout masks, which follow the samples and so differ from a plain loop's.


def dropout():
    return Case(Encoder(nn.Dropout(0.3)), two_views(), lambda model, batch: contrast(*map(model, batch)))


def dropout_on_concatenated_views():
    return concatenated_views()._replace(model=Encoder(nn.Dropout(0.3)))


PLAIN = [ignored_labels, class_weights, rare_ignored_label, summed, counted_by_hand, steady_state, psnr]
GLOBAL = [
    *(info_nce, concatenated_views, batch_dice, ranking, survival, codebook, running_centre, queue, load_balancing),
    *(hooked_features, multinomial, numpy_noise, own_generator, mixup_in_the_loss, mixup_in_the_collate),
    *(unmasked_padding, gradient_penalty, weighted_by_gradients, gradient_normalized_by_a_hook, fixed_batch_size),
    *(awkward_arguments, membranes, own_checkpoint, batch_norm),
]
LATE = [late_penalty, late_codebook, late_term, rare_mean, late_coupling_in_a_split_call]
NOISY = [dropout, dropout_on_concatenated_views]


def build(function):
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return function()
    finally:
        torch.set_default_dtype(default)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


class RowsInLatestStep:
    """A callback that logs the most rows which the encoder has backpropagated at a time."""

    def on_step_end(self, log):
        log("rows", max(vars(torch).pop("rows_seen", [0])))


def recipe_of(function):
    case = build(function)
    fields = {"loss": case.loss, "collate": case.collate, "metrics": case.metrics, "callbacks": [RowsInLatestStep()]}
    return anyrank.Recipe(model=case.model, train=case.data, val=case.data, optimizer=sgd, monitor=None, **fields)
