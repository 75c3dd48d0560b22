"""The baselines of docs/reference/results.md that are no variant of a zoo model."""

import copy
import time
from pathlib import Path
from typing import Any

import snntorch
import torch
from snntorch import functional as SF
from snntorch import utils
from torch import Tensor, nn
from torch.utils.data import DataLoader

from anyrank.data import load_events

EPOCHS = 15  # The zoo's default.


def snntorch_loop(data: str, seed: int) -> dict[str, float]:
    """Train the default net as snnTorch's tutorials do, on the split that the zoo's run with this `seed` has."""
    start = time.perf_counter()
    parts: Any = load_events(data, seed=seed)
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Conv2d(2, 12, 5),
        nn.MaxPool2d(2),
        snntorch.Leaky(beta=0.5, init_hidden=True),
        nn.Conv2d(12, 32, 5),
        nn.MaxPool2d(2),
        snntorch.Leaky(beta=0.5, init_hidden=True),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, len(parts.classes)),
        snntorch.Leaky(beta=0.5, init_hidden=True),
    )
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    criterion = SF.mse_count_loss(correct_rate=0.8, incorrect_rate=0.2)

    def spikes(frames: Tensor) -> Tensor:
        utils.reset(net)
        return torch.stack([net(frame) for frame in frames.float().unbind(1)])

    @torch.no_grad()
    def accuracy(dataset: Any) -> float:
        right = [spikes(frames).sum(0).argmax(1) == labels for frames, labels in DataLoader(dataset, 32)]
        return torch.cat(right).double().mean().item()

    best = -1.0
    for _ in range(EPOCHS):
        for frames, labels in DataLoader(parts.train, 32, shuffle=True):
            optimizer.zero_grad()
            criterion(spikes(frames), labels).backward()
            optimizer.step()
        score = accuracy(parts.val)
        if score > best:
            best = score
            best_weights = copy.deepcopy(net.state_dict())
    net.load_state_dict(best_weights)
    return {"val accuracy": best, "test accuracy": accuracy(parts.test), "seconds": time.perf_counter() - start}


def with_last_fifth_held_out(data: Path, folder: Path) -> Path:
    """Link the Decathlon's files into `folder`, split as examples/monai_unet.py splits them."""
    images = sorted(data.glob("imagesTr/[!.]*.nii.gz"))
    for index, image in enumerate(images):
        split = "train" if index < len(images) * 4 // 5 else "val"
        for kind, file in (("images", image), ("masks", data / "labelsTr" / image.name)):
            link = folder / split / kind / image.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(file.absolute())
    return folder
