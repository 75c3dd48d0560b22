"""What the small scripts share. Each of them has one fault, and runs without it if you pass --mended."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

MENDED = "--mended" in sys.argv


def make_data(count=200):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 8, generator=generator), torch.randint(3, (count,), generator=generator))


def join_ranks():
    """Join the processes that torchrun has started, and return this one's rank."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return dist.get_rank()


def make_ddp_model():
    return DistributedDataParallel(nn.Linear(8, 3).cuda())


def make_distributed_loader(data, **options):
    return DataLoader(data, batch_size=10, sampler=DistributedSampler(data), **options)


def take_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs.cuda()), labels.cuda()).backward()
    optimizer.step()


def train_one_epoch(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in loader:
        take_step(model, optimizer, inputs, labels)
