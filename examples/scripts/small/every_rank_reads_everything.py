"""Without a DistributedSampler or a shared seed, each rank reads the whole dataset in an order of its own."""

from torch.utils.data import DataLoader
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

join_ranks()
if MENDED:
    loader = make_distributed_loader(make_data())
else:
    loader = DataLoader(make_data(), batch_size=10, shuffle=True)  # warning: no DistributedSampler
train_one_epoch(make_ddp_model(), loader)
