"""NCCL exchanges only tensors that are on a GPU."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

join_ranks()
loader = make_distributed_loader(make_data())
train_one_epoch(make_ddp_model(), loader)
batches = torch.tensor(len(loader), device="cuda" if MENDED else "cpu")
dist.all_reduce(batches)  # fault: collective on the CPU
