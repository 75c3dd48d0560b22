"""A DistributedSampler shuffles by its epoch, which stays 0 unless you set it."""

import torch
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, take_step

join_ranks()
model = make_ddp_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = make_distributed_loader(make_data())
for epoch in range(10):
    if MENDED:
        loader.sampler.set_epoch(epoch)
    for inputs, labels in loader:  # warning: no set_epoch
        take_step(model, optimizer, inputs, labels)
