"""What --shards costs: with a shard for each process, and when one process replays several.

The guards are off on both sides, since their first seconds would weigh on such short runs.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torchvision
from scaling import seconds_a_step
from timing import Row, Setup, compare
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import anyrank

REPLAYED_SHARDS = 4


def cross_entropy(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def classifier(model: nn.Module, inputs: Tensor) -> anyrank.Recipe:
    return anyrank.Recipe(model=model, train=TensorDataset(inputs, torch.arange(len(inputs)) % 10), loss=cross_entropy)


def mlp() -> anyrank.Recipe:
    """It has no dropout and no BatchNorm, which the default mode pays for. So this is the hardest case."""
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return classifier(nn.Sequential(*layers), torch.rand(20_000, 784))


def transformer() -> anyrank.Recipe:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), num_layers=4)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))
    return classifier(model, torch.randint(1000, (2048, 64)))


def resnet() -> anyrank.Recipe:
    return classifier(torchvision.models.resnet18(num_classes=10), torch.rand(2048, 3, 32, 32))


def measure(setup: Setup) -> Iterator[Row]:
    models: dict[str, list[object]] = {
        "MLP": ["--model", f"{__file__}:mlp", "--max-steps", 600],
        "transformer": ["--model", f"{__file__}:transformer", "--max-steps", 20],
        "ResNet-18": ["--model", f"{__file__}:resnet", "--max-steps", 20],
        "uvae": ["--model", "uvae", "--size", 128, "--max-steps", 12],
        "snn": ["--model", "snn", "--data", setup.nmnist, "--max-steps", 60],
    }
    layouts = [(1, REPLAYED_SHARDS)] if torch.cuda.device_count() == 1 else [(2, 2), (1, REPLAYED_SHARDS)]
    for processes, shards in layouts:
        for name, flags in models.items():
            default = [*flags, "--no-guards", "--val-fraction", 0]
            modes = {"--shards": [*default, "--shards", shards], "the default mode": default}
            seconds: dict[str, list[float]] = {mode: [] for mode in modes}
            for _ in range(setup.rounds // 7):
                for mode, mode_flags in modes.items():
                    seconds[mode].append(seconds_a_step(mode_flags, runs=1, processes=processes))
            yield from compare(f"{name} step, {shards} shards on {processes} process(es)", seconds)
