"""A tensor on cuda:0 makes every rank open a CUDA context there, which fills GPU 0."""

import torch
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

join_ranks()
best_score = torch.zeros(1, device="cuda" if MENDED else "cuda:0")  # warning: another rank's GPU
train_one_epoch(make_ddp_model(), make_distributed_loader(make_data()))
