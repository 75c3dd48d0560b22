"""torch.load puts each tensor on the GPU from which it was saved, so every rank fills GPU 0."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

rank = join_ranks()
model = make_ddp_model()
if rank == 0:
    torch.save(model.state_dict(), "pretrained.pt")
dist.barrier()

if MENDED:
    weights = torch.load("pretrained.pt", map_location="cpu")
else:
    weights = torch.load("pretrained.pt")  # warning: no map_location
model.load_state_dict(weights)
train_one_epoch(model, make_distributed_loader(make_data()))
