"""Losses as they are written for one GPU, on two processes, beside the same losses written by hand for DDP.

The hand-written ones are exact too. They all-reduce the count of tokens, gather the embeddings with a gradient, or
all-reduce the codebook's statistics. The networks have no BatchNorm, which plain DDP cannot synchronize on a CPU.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ours import anyrank_with
from timing import DEVICE, Row, Setup, command, compare_memory, compare_turns
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from turns import GUARDS_WARMUP_SECONDS, AfterStep, Contender, take_turns

import anyrank
from anyrank.launch.process_state import keep_freed_memory

FILE = Path(__file__).absolute()
SAMPLES = 2048
BATCH_SIZES = {"language_model": 16, "simclr": 128, "vq_vae": 64}


def language_model() -> anyrank.Recipe:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=8000, n_positions=64, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    tokens = torch.randint(8000, (SAMPLES, 64))
    labels = tokens.masked_fill(torch.arange(64) >= torch.randint(8, 65, (SAMPLES, 1)), -100)

    def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
        return model(batch[0], labels=batch[1]).loss

    return anyrank.Recipe(model=GPT2LMHeadModel(config), train=(tokens, labels), loss=loss)


def language_model_with_mean() -> anyrank.Recipe:
    def loss(model: nn.Module, batch: list[Tensor]) -> anyrank.Mean:
        return anyrank.Mean(_sum_over_tokens(model, batch), (batch[1][:, 1:] != -100).sum())

    recipe = language_model()
    return anyrank.Recipe(model=recipe.model, train=recipe.train, loss=loss)


def _sum_over_tokens(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return model(batch[0], labels=batch[1], num_items_in_batch=1).loss


def _blocks(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Conv2d(before, after, 4, 2, 1), nn.GroupNorm(8, after), nn.ReLU()]
        layers += [nn.Conv2d(after, after, 3, 1, 1), nn.GroupNorm(8, after), nn.ReLU()]
    return layers


def _nt_xent(first: Tensor, second: Tensor) -> Tensor:
    views = F.normalize(torch.cat([first, second]))
    similarity = (views @ views.T / 0.2).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarity, torch.arange(len(views), device=views.device).roll(len(first)))


def simclr() -> anyrank.Recipe:
    model = nn.Sequential(*_blocks(3, 32, 64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 64))
    views = (torch.rand(SAMPLES, 3, 32, 32), torch.rand(SAMPLES, 3, 32, 32))
    return anyrank.Recipe(
        model=model, train=views, loss=lambda model, batch: _nt_xent(model(batch[0]), model(batch[1]))
    )


class Codebook(nn.Module):
    counts: Tensor
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.is_synchronized = False
        self.register_buffer("counts", torch.ones(256))
        self.register_buffer("sums", torch.randn(256, 32))

    def forward(self, latents: Tensor) -> Tensor:
        rows = latents.detach().movedim(1, -1).flatten(0, 2)
        codes = self.sums / self.counts[:, None]
        chosen = torch.cdist(rows, codes).argmin(1)
        statistics = rows.new_zeros(256, 33).index_add_(0, chosen, F.pad(rows, (0, 1), value=1))
        if self.is_synchronized:
            dist.all_reduce(statistics)
        self.sums.lerp_(statistics[:, :-1], 0.01)
        self.counts.lerp_(statistics[:, -1] + 1e-3, 0.01)
        return codes[chosen].view(len(latents), *latents.shape[2:], -1).movedim(-1, 1)


class VQVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*_blocks(3, 64, 128), nn.Conv2d(128, 32, 1))
        self.codebook = Codebook()
        widen = [nn.Conv2d(32, 128, 3, 1, 1), nn.ReLU(), nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ReLU()]
        self.decoder = nn.Sequential(*widen, nn.ConvTranspose2d(64, 3, 4, 2, 1))

    def forward(self, images: Tensor) -> Tensor:
        latents = self.encoder(images)
        codes = self.codebook(latents)
        return F.mse_loss(self.decoder(latents + (codes - latents).detach()), images) + F.mse_loss(latents, codes) / 4


def vq_vae() -> anyrank.Recipe:
    return anyrank.Recipe(
        model=VQVAE(), train=(torch.rand(SAMPLES, 3, 32, 32),), loss=lambda model, batch: model(*batch)
    )


def _loss_for_ddp(name: str, model: nn.Module, batch: list[Tensor]) -> Tensor:
    """DDP averages the ranks' gradients."""
    if name == "language_model":
        tokens = (batch[1][:, 1:] != -100).sum()
        dist.all_reduce(tokens)
        return _sum_over_tokens(model, batch) * dist.get_world_size() / tokens
    if name == "simclr":
        own = torch.stack([model(batch[0]), model(batch[1])])
        gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, own.detach())
        gathered[dist.get_rank()] = own
        first, second = torch.cat(gathered, 1)
        return _nt_xent(first, second) * dist.get_world_size()
    return model(*batch)


def by_hand(after_step: AfterStep, name: str) -> None:
    """Its data is on the device already, and it has anyrank's allocator settings."""
    keep_freed_memory()
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
    if DEVICE.type == "cuda":
        torch.cuda.set_device(dist.get_rank())
    torch.manual_seed(0)
    recipe: Any = globals()[name]()
    if name == "vq_vae":
        recipe.model.codebook.is_synchronized = True
    model = DistributedDataParallel(recipe.model.to(DEVICE), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    tensors = [tensor.to(DEVICE) for tensor in recipe.train]
    while True:
        for rows in torch.randperm(SAMPLES).split(BATCH_SIZES[name]):
            own_rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
            _loss_for_ddp(name, model, [tensor[own_rows] for tensor in tensors]).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def _peak_mib(name: str) -> float:
    flags = ["--model", f"{FILE}:{name}", "--batch-size", 64, "--max-steps", 4, "--processes", 2]
    with command(*flags) as (_, summary):
        pass
    return max(summary["peak_memory_mib"])


def measure(setup: Setup) -> Iterator[Row]:
    for name, batch_size in BATCH_SIZES.items():
        flags = ["--model", f"{FILE}:{name}", "--batch-size", batch_size, "--threads", 1]
        contenders = {
            "anyrank": anyrank_with(*flags, processes=2),
            "DDP by hand": Contender("coupled.by_hand", (name,), processes=2),
        }
        seconds = take_turns(contenders, 8, setup.rounds, GUARDS_WARMUP_SECONDS)
        yield from compare_turns(f"`{name}`, 2 processes", seconds)
    own_loss, with_mean = map(_peak_mib, ["language_model", "language_model_with_mean"])
    yield compare_memory("`language_model`, batch 64, peak memory", own_loss, "`anyrank.Mean`", with_mean)
