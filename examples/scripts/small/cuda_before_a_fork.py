"""A process that has started CUDA cannot hand it on to the ranks that it forks."""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from toy import MENDED, make_data, make_ddp_model, make_distributed_loader, train_one_epoch


def run(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method="tcp://localhost:29500", rank=rank, world_size=2)
    train_one_epoch(make_ddp_model(), make_distributed_loader(make_data()))


if __name__ == "__main__":
    if not MENDED:
        print("Training on", torch.cuda.get_device_name(0))  # fault: CUDA before a fork
    mp.start_processes(run, nprocs=2, start_method="fork")
