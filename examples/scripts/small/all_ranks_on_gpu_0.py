"""A bare "cuda" is GPU 0 in every process, until torch.cuda.set_device says otherwise."""

import torch
import torch.distributed as dist
from torch import nn
from toy import MENDED, make_data, make_distributed_loader, train_one_epoch

dist.init_process_group("nccl")
if MENDED:
    torch.cuda.set_device(dist.get_rank())
model = nn.Linear(8, 3).to("cuda")  # fault: all ranks on one GPU
train_one_epoch(nn.parallel.DistributedDataParallel(model), make_distributed_loader(make_data()))
