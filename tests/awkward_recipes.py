"""Recipes that are hard to keep the same on any number of processes, or through a stop.

A comment `# at: NAME` marks the line that a warning about that recipe should name.
"""

import copy
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyrank import LocalRule, Phase, Recipe

SAMPLES = 26  # With batches of 8, the last has 2, and leaves one of three ranks without a sample.
RARE = 2  # Only two samples have this label, and neither is among the five of the dry run.


def line_of(name):
    lines = Path(__file__).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# at: {name}")]
    return f"awkward_recipes.py:{number}"


def points(count=SAMPLES):
    labels = torch.arange(count) % 2
    labels[[3, count - 1]] = RARE
    return torch.randn(count, 4), labels


def net(*middle):
    return nn.Sequential(nn.Linear(4, 6, bias=False), *middle, nn.Tanh(), nn.Linear(6, 3))


def per_sample(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def make(model=None, **fields):
    return Recipe(**{"model": model or net(), "train": points(), "val": points(11), "loss": per_sample} | fields)


def with_step_counter(model):
    model.register_buffer("steps", torch.tensor(0))
    return model


# These must be the same on any number of processes, without a warning.


def names_that_only_some_ranks_have():
    def loss(model, batch):
        losses = per_sample(model, batch)
        return {f"class{label}": losses * (batch[1] == label) for label in batch[1].unique().tolist()} | {
            "loss": losses
        }

    def metrics(model, batch):
        return {f"count{label}": batch[1] == label for label in batch[1].tolist()}

    return make(loss=loss, metrics=metrics)


def statistics_that_only_some_ranks_have():
    def statistics(model, batch):
        return {str(label): batch[0][batch[1] == label].sum(0) for label in batch[1].tolist()}

    def change(model, sums, count):
        return {"weight": torch.stack([sums.get(str(label), 0 * model.weight[0]) for label in range(3)])}

    return make(
        nn.Linear(4, 3), loss=None, phases=[Phase(name="a", rule=LocalRule(statistics=statistics, change=change))]
    )


def constant_loss_on_some_ranks():
    def loss(model, batch):
        counts = batch[1] == 1
        return per_sample(model, batch) * counts if counts.any() else torch.tensor(0.0)

    return make(loss=loss)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(4, 4, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) @ self.mix, 6)


def complex_weights():
    return make(net(Spectral()))


def gradient_penalty():
    @torch.enable_grad()
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(inputs)[:, 0].sum(), inputs, create_graph=True)
        return per_sample(model, batch) + (slopes.square().sum(1).sqrt() - 1).square()

    return make(net(nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, eps=0.1)), loss=loss)


def adversarial_examples():
    @torch.enable_grad()
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(per_sample(model, (inputs, batch[1])).sum(), inputs)
        directions = slopes / slopes.norm(dim=1, keepdim=True)  # A padding sample's slopes must not be zero.
        return per_sample(model, (batch[0] + 0.1 * (slopes + directions), batch[1]))

    return make(net(nn.BatchNorm1d(6, eps=0.1)), loss=loss)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True) if self.training else super().forward(x)


def reentrant_checkpoint():
    return make(net(Checkpointed(nn.Linear(6, 6, bias=False), nn.Tanh())))


class OnlyPositive(nn.Module):
    """Every rank runs the BatchNorm layer, but it may get no sample."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2, eps=0.1)

    def forward(self, x):
        chosen = x[:, 0] > 0.2
        return x.index_put((chosen,), self.norm(x[chosen].view(-1, 2, 3)).flatten(1))


def batch_norm_on_a_subset():
    return make(net(OnlyPositive()))


@dataclass(frozen=True)
class Pair:
    inputs: torch.Tensor
    labels: torch.Tensor


def dataclass_batches():
    def loss(model, pair):
        assert pair.inputs.dtype == model[0].weight.dtype
        return per_sample(model, (pair.inputs, pair.labels))

    return make(loss=loss, collate=lambda samples: Pair(*torch.utils.data.default_collate(samples)))


def plain_values():
    def loss(model, inputs):
        return {"loss": model(inputs).square(), "constant": torch.tensor(2.0), "numpy": np.float32(3)}

    def pictures(model, inputs, cases):
        return {cases.names[0]: inputs.view(-1, 1, 2, 2)}

    def summarize(model, means):
        return {"root": math.sqrt(means["loss"])}

    return make(train=torch.randn(SAMPLES, 4), val=np.ones((5, 4)), loss=loss, summarize=summarize, pictures=pictures)


class Jitter:
    """Like MONAI's random transforms, it draws from a generator of its own, which has a method to seed it."""

    def __init__(self):
        self.R = np.random.RandomState()

    def set_random_state(self, seed=None, state=None):
        self.R = np.random.RandomState(seed)

    def __call__(self, inputs):
        return inputs + self.R.normal()


class Transformed:
    def __init__(self, transform):
        self.inputs, self.labels = points()
        self.transform = transform

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.transform(self.inputs[index]), self.labels[index]


def seedable_transform():
    return make(train=torch.utils.data.Subset(Transformed(Jitter()), range(SAMPLES)))


def generator_that_is_seeded_for_each_sample():
    rng = random.Random()

    def add_noise(inputs):
        rng.seed(random.getrandbits(32))
        return inputs + rng.random()

    return make(train=Transformed(add_noise))


class Caching(nn.Module):
    def forward(self, x):
        self.latest = x
        return x


def harmless_cache():
    return make(net(Caching()))


SOUND = [
    *(names_that_only_some_ranks_have, statistics_that_only_some_ranks_have, constant_loss_on_some_ranks),
    *(complex_weights, gradient_penalty, adversarial_examples, reentrant_checkpoint, batch_norm_on_a_subset),
    *(dataclass_batches, plain_values, seedable_transform, generator_that_is_seeded_for_each_sample, harmless_cache),
]


# These couple their samples, or differ by rank, in a way that the dry run cannot see.


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("codes", torch.zeros(6))

    def forward(self, x):
        if self.training and self.calls.add_(1) >= 6:
            self.codes = 0.9 * self.codes + 0.1 * x.detach().mean(0)
        return x


def late_codebook():
    return make(net(Codebook()))


def max_norm():
    embedding = nn.Embedding(SAMPLES, 4, max_norm=0.1)
    embedding.weight.data.fill_(0.0499)
    words = torch.arange(SAMPLES)
    return make(nn.Sequential(embedding, net()), train=(words, words % 3), val=None)


def rare_mask():
    def loss(model, batch):
        counts = batch[1] != RARE
        return (per_sample(model, batch) * counts).sum() / counts.sum().clamp(min=1)

    return make(loss=loss, val=None)


def late_batch_term():
    def loss(model, batch):
        logits = model(batch[0])
        if model.training and model.steps.add_(1) > 4:
            logits = logits - 0.1 * logits.mean(0)
        return F.cross_entropy(logits, batch[1], reduction="none")

    return make(with_step_counter(net()), loss=loss)


def callback_on_one_rank():
    class Shrink:
        def on_step_end(self, model, step, is_main):
            if step == 6 and is_main:
                model[0].weight.mul_(0.5)

    return make(callbacks=[Shrink()])


def own_generator(seed=0):
    class Noise:
        def __init__(self):
            self.rng = np.random.default_rng(seed)

        def __call__(self, inputs):
            return inputs + self.rng.normal()

    return make(train=Transformed(Noise()))


# These reach a collective on some ranks only.


class RareBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net()
        self.norm = nn.BatchNorm1d(2)
        self.other_norm = nn.BatchNorm1d(2)


def batch_norm_in_a_branch():
    def loss(model, batch):
        inputs, labels = batch
        if (labels == RARE).any():
            model.norm(inputs.view(-1, 2, 2))  # at: batch_norm_in_a_branch
        return per_sample(model.body, batch)

    return make(RareBranch(), loss=loss)


def another_batch_norm_in_each_branch():
    def loss(model, batch):
        norm = model.norm if (batch[1] == RARE).any() else model.other_norm
        norm(batch[0].view(-1, 2, 2))  # at: another_batch_norm_in_each_branch
        return per_sample(model.body, batch)

    return make(RareBranch(), loss=loss)


def batch_norm_that_only_some_ranks_use():
    def loss(model, batch):
        extra = model.norm(model.body[0](batch[0]).view(-1, 2, 3))  # at: batch_norm_that_only_some_ranks_use
        losses = per_sample(model.body, batch)
        return losses + extra[:, 0, 0] * (batch[1] == RARE) if (batch[1] == RARE).any() else losses

    return make(RareBranch(), loss=loss)


def all_reduce_in_a_branch():
    def loss(model, batch):
        if (batch[1] == RARE).any() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(3))
        return per_sample(model, batch)

    return make(loss=loss)


# These keep state that no state dict holds.

CALLS = Counter()


def python_state():
    CALLS.clear()
    in_closure = 0
    model = net()
    model.register_buffer("unsaved", torch.zeros(()), persistent=False)
    model.register_buffer("limits", torch.tensor([math.inf, math.nan]))

    def loss(model, batch):
        nonlocal in_closure
        if model.training and model.steps.add_(1) > 3:  # The dry run does not get this far.
            in_closure += 1
            CALLS["loss"] += 1
            model.unsaved += 1
            model.count = getattr(model, "count", 0) + 1
            model.recent.append(np.float64(model.count))
        weight = 1 + in_closure + CALLS["loss"] + model.unsaved + getattr(model, "count", 0) + sum(model.recent)
        return per_sample(model, batch) + 0.01 * weight * model[0].weight.square().sum()

    model.recent = deque(maxlen=2)
    return make(with_step_counter(model), loss=loss)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = {"temperature": 1.0, "history": torch.zeros(2)}

    def forward(self, x):
        return x / self.settings["temperature"]

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = copy.deepcopy(state)


def extra_state():
    model = net(Annealed())

    def summarize(model, means):
        model[1].settings["temperature"] += 1
        return {}

    return make(model, summarize=summarize)


class Lookahead(torch.optim.Optimizer):
    """It has a field of its own in its state dict, plain attributes, and another optimizer inside."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.05)
        super().__init__(self.inner.param_groups, {})
        self.steps = 0
        self.slow = {parameter: parameter.detach().clone() for parameter in parameters}
        self._share = [0.5]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        if self.steps % 3 == 0:
            self._share[0] *= 0.9
            for parameter, slow in self.slow.items():
                parameter.copy_(slow.lerp_(parameter, self._share[0]))

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups
        self.steps = state["steps"]


def optimizer_with_more_state():
    return make(optimizer=Lookahead, schedule="cosine")


def optimizer_shared_by_phases():
    model = net()
    shared = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    phases = [
        Phase(name="a", loss=per_sample, optimizer=shared, lr=0.1, epochs=1),
        Phase(name="b", loss=per_sample, epochs=1),
        Phase(name="c", loss=per_sample, optimizer=shared),
    ]
    return make(model, loss=None, phases=phases)


STATEFUL = [python_state, extra_state, optimizer_with_more_state, optimizer_shared_by_phases, complex_weights]


def state_in_an_iterator():
    model = net()
    model.ramp = itertools.count(1)
    return make(model, loss=lambda model, batch: per_sample(model, batch) * min(next(model.ramp), 1))


def centred():
    """Without calibration, each rank centres its own samples."""
    return make(loss=lambda model, batch: per_sample(model, (batch[0] - batch[0].mean(0), batch[1])))
