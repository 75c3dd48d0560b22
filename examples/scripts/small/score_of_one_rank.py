"""Each rank validates on its share of the data, and rank 0 prints the score of its share as that of the whole."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

rank = join_ranks()
model = make_ddp_model()
train_one_epoch(model, make_distributed_loader(make_data()))

counts = torch.zeros(2, device="cuda")
with torch.no_grad():
    for inputs, labels in make_distributed_loader(make_data(100)):  # warning: score of one rank
        counts[0] += (model(inputs.cuda()).argmax(1) == labels.cuda()).sum()
        counts[1] += len(labels)
if MENDED:
    dist.all_reduce(counts)
if rank == 0:
    print(f"Accuracy: {counts[0] / counts[1]:.2f}")
