"""Trainings as people write them for one GPU, for benchmarks/scripts.py. `train` also takes the changes for DDP."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES = 2048

Work = tuple[nn.Module, TensorDataset, int]  # A model, its data and the batch size.


def cnn() -> Work:
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10))
    return model, TensorDataset(torch.rand(SAMPLES, 3, 32, 32), torch.randint(10, (SAMPLES,))), 64


def resnet() -> Work:
    from torchvision.models import resnet18

    return resnet18(num_classes=10), cnn()[1], 64


class Transformer(nn.Module):
    def __init__(self, outputs: int, *, is_pooled: bool) -> None:
        super().__init__()
        self.is_pooled = is_pooled
        self.embedding = nn.Embedding(2000, 128)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.1, batch_first=True), 4)
        self.head = nn.Linear(128, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.encoder(self.embedding(tokens))
        return self.head(features.mean(1) if self.is_pooled else features)


def transformer() -> Work:
    data = TensorDataset(torch.randint(2000, (SAMPLES, 64)), torch.randint(10, (SAMPLES,)))
    return Transformer(10, is_pooled=True), data, 32


def language_model() -> Work:
    tokens = torch.randint(2000, (SAMPLES, 64))
    return Transformer(2000, is_pooled=False), TensorDataset(tokens, tokens.roll(-1, 1)), 32


def spiking_net() -> Work:
    from snntorch import Leaky

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), Leaky(0.5, 0.3, init_hidden=True)]

    readout = [nn.Flatten(), nn.Linear(800, 10), Leaky(0.5, 0.3, init_hidden=True, output=True)]
    events = (torch.rand(SAMPLES // 4, 16, 2, 34, 34) < 0.1).float()
    return nn.Sequential(*block(2, 12), *block(12, 32), *readout), TensorDataset(events, torch.randint(10, (512,))), 64


def call_for_each_time_step(net: nn.Module, events: Tensor) -> Tensor:
    from snntorch import utils

    utils.reset(net)
    return torch.stack([net(frame)[0] for frame in events.unbind(1)]).sum(0)


def train(model: nn.Module, forward: Callable[[Tensor], Tensor], loader: Any, after_step: Callable[[], None]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    while True:
        for inputs, labels in loader:
            loss = F.cross_entropy(forward(inputs.to(DEVICE)).flatten(0, -2), labels.to(DEVICE).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()


def main(name: str, after_step: Callable[[], None]) -> None:
    torch.manual_seed(0)
    model, data, batch_size = globals()[name]()
    model.to(DEVICE)
    forward = (lambda events: call_for_each_time_step(model, events)) if name == "spiking_net" else model
    train(model, forward, DataLoader(data, batch_size, shuffle=True), after_step)


if __name__ == "__main__":
    main(sys.argv[1], sys.modules["scripts"].step_is_done)
