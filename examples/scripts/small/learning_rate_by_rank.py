"""The learning rate is scaled by the rank in place of the number of ranks, so the same gradient gives two models."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader

rank = join_ranks()
model = make_ddp_model()
scale = dist.get_world_size() if MENDED else rank + 1
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * scale)
for inputs, labels in make_distributed_loader(make_data()):
    torch.nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda()).backward()
    optimizer.step()  # fault: weights differ
    optimizer.zero_grad()
