"""Of 201 samples, rank 0 gets 101. Its extra batch waits for gradients that rank 1 never sends."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, take_step

rank = join_ranks()
data = make_data(201)
if MENDED:
    loader = make_distributed_loader(data)
else:
    loader = DataLoader(Subset(data, range(rank, len(data), dist.get_world_size())), batch_size=10)
model = make_ddp_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in loader:  # fault: unequal batches
    take_step(model, optimizer, inputs, labels)
