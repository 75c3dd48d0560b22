"""What --shards costs: with a shard for each process, and when one process replays several.

The guards are off on both sides, since their first seconds would weigh on such short runs.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
import torchvision
from timing import Row, Setup, command, compare
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import anyrank

BATCH = 32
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


def seconds_a_step(flags: Sequence[object], processes: int) -> float:
    common = ["--batch-size", BATCH, "--threads", 1, "--no-guards", "--val-fraction", 0]
    with command(*flags, *common, "--processes", processes) as (_, summary):
        pass
    assert summary["processes"] == processes
    return BATCH / summary["samples_per_s"]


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
            seconds: dict[str, list[float]] = {"--shards": [], "the default mode": []}
            for _ in range(setup.rounds // 7):
                seconds["--shards"].append(seconds_a_step([*flags, "--shards", shards], processes))
                seconds["the default mode"].append(seconds_a_step(flags, processes))
            yield from compare(f"{name} step, {shards} shards on {processes} process(es)", seconds)
