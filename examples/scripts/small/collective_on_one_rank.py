"""Rank 0 waits in an all-reduce that rank 1 never joins."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, take_step

rank = join_ranks()
model = make_ddp_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in make_distributed_loader(make_data()):
    take_step(model, optimizer, inputs, labels)
    samples = torch.tensor(len(inputs), device="cuda")
    if rank == 0 or MENDED:
        dist.all_reduce(samples)  # fault: collective on some ranks
    if rank == 0:
        print(f"A step on {samples} samples")
