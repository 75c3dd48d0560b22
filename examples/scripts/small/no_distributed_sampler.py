"""Without a DistributedSampler, ranks that share a seed train on the same batches."""

import torch
from torch.utils.data import DataLoader, DistributedSampler
from toy import MENDED, join_ranks, make_data, make_ddp_model, train_one_epoch

join_ranks()
torch.manual_seed(0)
data = make_data()
if MENDED:
    loader = DataLoader(data, batch_size=10, sampler=DistributedSampler(data))
else:
    loader = DataLoader(data, batch_size=10, shuffle=True)  # fault: same batches
train_one_epoch(make_ddp_model(), loader)
