"""DDP averages gradients, and knows nothing of a Hebbian change that the loop makes by hand."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader

join_ranks()
model = make_ddp_model()
with torch.no_grad():
    for inputs, _ in make_distributed_loader(make_data()):
        inputs = inputs.cuda()
        change = model(inputs).T @ inputs
        if MENDED:
            dist.all_reduce(change)
        model.module.weight += 0.001 * change  # fault: weights differ
