"""Two processes write one file at the same time."""

import torch
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

rank = join_ranks()
model = make_ddp_model()
train_one_epoch(model, make_distributed_loader(make_data()))
if rank == 0 or not MENDED:
    torch.save(model.module.state_dict(), "best.pt")  # warning: all ranks write one file
