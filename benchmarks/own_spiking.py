"""A training step of a user's own Sequential of snnTorch layers through `run_over_time`, beside snnTorch's loop.

Both get the same dense frames and the same briefly trained weights, since an untrained net hardly fires, which would
flatter a kernel that pays by the spike.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import snntorch
import torch
from snntorch import functional as SF
from snntorch import surrogate
from timing import DEVICE, Row, Setup, compare, race
from torch import Tensor, nn
from torch.utils.data import default_collate

from anyrank.data import load_events
from anyrank.models import run_over_time

BATCH = 32
TIME_STEPS = 30
TRAINING_STEPS = 60
LEARNING_RATE = 5e-3
CRITERION = SF.mse_count_loss(correct_rate=0.8, incorrect_rate=0.2)
Forward = Callable[[nn.Module, Tensor], Tensor]


def tutorial_net() -> nn.Sequential:
    """The network of snnTorch's tutorial on N-MNIST."""
    leaky = partial(snntorch.Leaky, beta=0.5, spike_grad=surrogate.atan(), init_hidden=True)
    return nn.Sequential(
        *(nn.Conv2d(2, 12, 5), nn.MaxPool2d(2), leaky()),
        *(nn.Conv2d(12, 32, 5), nn.MaxPool2d(2), leaky()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 10), leaky(output=True)),
    )


def padded_net() -> nn.Sequential:
    """A network with padding, pooling after the neurons, and a wide hidden layer."""
    spike_grad = surrogate.fast_sigmoid(slope=25)
    leaky = partial(snntorch.Leaky, beta=0.9, learn_beta=True, spike_grad=spike_grad, init_hidden=True)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 16, 3, padding=1, bias=False), leaky(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(16, 32, 3, padding="same"), leaky(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 64), leaky()),
        *(nn.Linear(64, 10), leaky(output=True)),
    )


def deep_net() -> nn.Sequential:
    """Three small kernels, average pooling, and neurons that reset to zero."""
    leaky = partial(snntorch.Leaky, beta=0.8, reset_mechanism="zero", threshold=0.5, init_hidden=True)
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.AvgPool2d(2), leaky()),
        *(nn.Conv2d(8, 24, 3, padding=1), nn.MaxPool2d(2), leaky()),
        *(nn.Conv2d(24, 48, 3), nn.MaxPool2d(2), leaky()),
        *(nn.Flatten(), nn.Linear(48 * 3 * 3, 10), leaky(output=True)),
    )


def snntorchs_loop(net: nn.Module, frames: Tensor) -> Tensor:
    for module in net.modules():
        if isinstance(module, snntorch.Leaky):
            module.reset_mem()
    return torch.stack([net(frame)[0] for frame in frames])


def random_batch(part: Any) -> tuple[Tensor, Tensor]:
    """Return frames (time, batch, polarity, height, width) and their labels."""
    frames, labels = default_collate([part[index] for index in torch.randperm(len(part))[:BATCH].tolist()])
    return frames.transpose(0, 1).float().contiguous().to(DEVICE), labels.to(DEVICE)


def train_briefly(net: nn.Module, part: Any) -> None:
    optimizer = torch.optim.Adam(net.parameters(), lr=LEARNING_RATE)
    for _ in range(TRAINING_STEPS):
        take_step(run_over_time, net, optimizer, *random_batch(part))


def take_step(
    forward: Forward, net: nn.Module, optimizer: torch.optim.Optimizer, frames: Tensor, labels: Tensor
) -> None:
    CRITERION(forward(net, frames), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def make_step(forward: Forward, net: nn.Module, frames: Tensor, labels: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.Adam(net.parameters(), lr=0, fused=True)
    return partial(take_step, forward, net, optimizer, frames, labels)


@torch.no_grad()
def require_equal_spikes(net: nn.Module, frames: Tensor) -> None:
    """This compares in float64, since in float32 the order of a sum can tip a membrane that lies at the threshold."""
    net = copy.deepcopy(net).double()
    spikes = run_over_time(net, frames.double())
    for module in net.modules():
        if isinstance(module, snntorch.Leaky) and not module.output:
            module.register_forward_hook(lambda _module, _inputs, output: output.double())
    assert torch.equal(spikes, snntorchs_loop(net, frames.double()).double()), "The spikes differ from snnTorch's."
    assert spikes.mean() > 0.02, "The net hardly fires."


def measure(setup: Setup) -> Iterator[Row]:
    part = load_events(setup.nmnist, time_steps=TIME_STEPS).train
    for name, make_net in (
        ("the tutorial's net", tutorial_net),
        ("a padded net", padded_net),
        ("a deep net", deep_net),
    ):
        net = make_net().to(DEVICE)
        train_briefly(net, part)
        frames, labels = random_batch(part)
        require_equal_spikes(net, frames)
        contenders = {
            "anyrank": make_step(run_over_time, net, frames, labels),
            "snnTorch": make_step(snntorchs_loop, copy.deepcopy(net), frames, labels),
        }
        work = f"`run_over_time` step, {name}, {'N-MNIST' if setup.nmnist else 'demo recordings'}, T={TIME_STEPS}"
        yield from compare(work, race(contenders, setup.rounds))
