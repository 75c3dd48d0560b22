"""Data as users write it, with small models, so that the loop and the loader are the cost. Each function is a recipe.

The peers take its model, its loss and its DataLoader.
"""

import io
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import anyrank

FEATURES = 20
CLASSES = 10


def cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    inputs, labels = batch.values() if isinstance(batch, dict) else batch
    return F.cross_entropy(model(inputs), labels)


def classifier(model: nn.Module, dataset: Any, batch_size: int, **arguments: Any) -> anyrank.Recipe:
    train = DataLoader(dataset, batch_size, shuffle=not isinstance(dataset, IterableDataset), **arguments)
    return anyrank.Recipe(model=model, train=train, loss=cross_entropy, predict=lambda model, batch: model(batch[0]))


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def small_cnn() -> nn.Module:
    blocks = [layer for pair in ((3, 16), (16, 32)) for layer in (nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 6 * 6, CLASSES))


def columns(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, FEATURES), torch.arange(rows) % CLASSES


def pictures(count: int, side: int) -> np.ndarray:
    coarse = torch.rand(count, 3, 8, 8)
    return (255 * F.interpolate(coarse, side, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous().numpy()


def as_jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg")
    return file.getvalue()


class Table(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        self.features, self.labels = columns(rows)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.features[index], self.labels[index]


def table(rows: int = 200_000) -> anyrank.Recipe:
    return classifier(small_mlp(), Table(rows), 256)


def validated_table() -> anyrank.Recipe:
    return replace(table(1000), val=DataLoader(Table(200_000), 256))


class TableStream(IterableDataset[Any]):
    def __init__(self, rows: int) -> None:
        self.features, self.labels = columns(rows)

    def __iter__(self) -> Iterator[Any]:
        for index in range(len(self.labels)):
            yield self.features[index], self.labels[index]


def stream(rows: int = 200_000) -> anyrank.Recipe:
    return classifier(small_mlp(), TableStream(rows), 256)


class StatefulStream(TableStream):
    position = 0

    def __iter__(self) -> Iterator[Any]:
        while self.position < len(self.labels):
            self.position += 1
            yield self.features[self.position - 1], self.labels[self.position - 1]
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def stateful_stream() -> anyrank.Recipe:
    return classifier(small_mlp(), StatefulStream(1_100_000), 1000)


class Pictures(Dataset[Any]):
    def __init__(self, count: int, transform: Any) -> None:
        self.pixels = pictures(count, 32)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.pixels[index])), index % CLASSES


def transformed_images() -> anyrank.Recipe:
    from torchvision import transforms

    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    return classifier(small_cnn(), Pictures(20_000, transform), 64)


def image_folder() -> anyrank.Recipe:
    from torchvision import datasets, transforms

    folder = Path(tempfile.mkdtemp(dir="."))
    for number, pixels in enumerate(pictures(3000, 96)):
        file = folder / str(number % CLASSES) / f"{number}.jpg"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(as_jpeg(pixels))
    transform = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    return classifier(small_cnn(), datasets.ImageFolder(folder, transform), 32)


class NoisyArrays(Table):
    def __init__(self, rows: int) -> None:
        self.rows, self.classes = (column.numpy() for column in columns(rows))
        self.labels = torch.from_numpy(self.classes)

    def __getitem__(self, index: int) -> Any:
        noise = np.random.normal(0, 0.1, FEATURES).astype(np.float32)
        return self.rows[index] + noise, self.classes[index]


def noisy_arrays() -> anyrank.Recipe:
    return classifier(small_mlp(), NoisyArrays(200_000), 128)


class BatchedTable(Table):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(zip(self.features[indices], self.labels[indices], strict=True))


def batched_table() -> anyrank.Recipe:
    return classifier(small_mlp(), BatchedTable(200_000), 512)


def hugging_face() -> anyrank.Recipe:
    import datasets

    features, labels = columns(100_000)
    dataset = datasets.Dataset.from_dict({"features": features.numpy(), "label": labels.numpy()})
    return classifier(small_mlp(), dataset.with_format("torch"), 128)


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2000, 64, padding_idx=0)
        self.lstm = nn.LSTM(64, 64, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, CLASSES))

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        last = (tokens > 0).sum(1) - 1
        return self.head(states[torch.arange(len(tokens)), last])


def pad(samples: list[Any]) -> tuple[Tensor, Tensor]:
    texts, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True), torch.tensor(labels)


def padded_text() -> anyrank.Recipe:
    lengths = torch.randint(5, 40, (20_000,)).tolist()
    texts = [(torch.randint(1, 2000, (length,)).tolist(), length % CLASSES) for length in lengths]
    return classifier(Reader(), texts, 64, collate_fn=pad)


class JpegShards(IterableDataset[Any]):
    """It stands for archives of photos, which are dealt out to a DataLoader's workers."""

    def __init__(self, shards: int) -> None:
        self.shards = shards
        self.jpegs = [as_jpeg(pixels) for pixels in pictures(16, 640)]

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        for shard in range(worker.id, self.shards, worker.num_workers) if worker else range(self.shards):
            for number in range(shard, shard + 2000):
                image = Image.open(io.BytesIO(self.jpegs[number % len(self.jpegs)])).resize((32, 32))
                yield torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, number % CLASSES


def jpeg_shards() -> anyrank.Recipe:
    return classifier(small_cnn(), JpegShards(8), 32, num_workers=4)


class Windows(Dataset[Any]):
    def __init__(self) -> None:
        self.series = np.random.default_rng(0).normal(size=(100_000, 4))

    def __len__(self) -> int:
        return len(self.series) - 64

    def __getitem__(self, index: int) -> Any:
        window = self.series[index : index + 64]
        window = (window - window.mean(0)) / window.std(0)
        return {"window": torch.tensor(window.T, dtype=torch.float32), "label": index % CLASSES}


def time_series() -> anyrank.Recipe:
    blocks = [nn.Conv1d(4, 32, 5), nn.BatchNorm1d(32), nn.GELU(), nn.Conv1d(32, 32, 5, stride=2), nn.GELU()]
    return classifier(nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 28, CLASSES)), Windows(), 64)


def parquet_stream() -> anyrank.Recipe:
    import datasets

    folder = Path(tempfile.mkdtemp(dir="."))
    for number in range(4):
        features, labels = columns(20_000)
        rows = datasets.Dataset.from_dict({"features": features.numpy(), "label": labels.numpy()})
        rows.to_parquet(folder / f"{number}.parquet")
    rows = datasets.load_dataset("parquet", data_files=str(folder / "*.parquet"), split="train", streaming=True)
    return classifier(small_mlp(), rows.shuffle(seed=0, buffer_size=1000).with_format("torch"), 128)
