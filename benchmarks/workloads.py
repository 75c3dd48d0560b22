"""Models as users bring them, with random data. Each function is a recipe, which the peers train too."""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

import anyrank


def cross_entropy(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def classifier(model: nn.Module, inputs: Tensor) -> anyrank.Recipe:
    return anyrank.Recipe(model=model, train=TensorDataset(inputs, torch.arange(len(inputs)) % 10), loss=cross_entropy)


def mlp() -> anyrank.Recipe:
    model = nn.Sequential(
        nn.Linear(784, 512),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(512, 10),
    )
    return classifier(model, torch.rand(32_000, 784))


def transformer() -> anyrank.Recipe:
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, dropout=0.1, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=4)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))
    return classifier(model, torch.randint(1000, (32_000, 64)))


def resnet() -> anyrank.Recipe:
    return classifier(torchvision.models.resnet18(num_classes=10), torch.rand(8192, 3, 32, 32))


def wide(width: int = 2004) -> anyrank.Recipe:
    """Its weights take 92 MiB. It validates, so that the run also keeps the best weights."""
    layers = [nn.Linear(width, width) for _ in range(6)]
    train, val = (TensorDataset(torch.rand(size, width), torch.arange(size) % 10) for size in (96, 32))
    return anyrank.Recipe(model=nn.Sequential(*layers), train=train, val=val, loss=cross_entropy)


class Computed(Dataset[tuple[Tensor, int]]):
    """It takes no memory, however many samples it has."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full((8,), index / self.size), index % 10


def long(samples: int = 50_000_000) -> anyrank.Recipe:
    return anyrank.Recipe(model=nn.Linear(8, 10), train=Computed(samples), val=Computed(64), loss=cross_entropy)
