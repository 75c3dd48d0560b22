"""Both processes call themselves rank 0, and wait for a rank 1 that never comes."""

import os

import torch
import torch.distributed as dist
from toy import MENDED, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
rank = int(os.environ["RANK"]) if MENDED else 0
dist.init_process_group("nccl", rank=rank, world_size=2)  # fault: same rank twice
train_one_epoch(make_ddp_model(), make_distributed_loader(make_data()))
