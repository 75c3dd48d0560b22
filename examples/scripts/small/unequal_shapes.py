"""The ranks have found different numbers of hard samples, but `all_gather` needs tensors of one shape."""

import torch
import torch.distributed as dist
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

rank = join_ranks()
train_one_epoch(make_ddp_model(), make_distributed_loader(make_data()))
hard_samples = torch.arange(3 + rank, device="cuda")
gathered = [torch.empty_like(hard_samples) for _ in range(dist.get_world_size())]
if MENDED:
    dist.all_gather_object(gathered, hard_samples.tolist())
else:
    dist.all_gather(gathered, hard_samples)  # fault: unequal shapes
