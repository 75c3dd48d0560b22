"""The workers take their seeds from their rank's generator. With one seed, all ranks add the same noise."""

import numpy as np
import torch
from torch.utils.data import TensorDataset
from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch


class NoisyData(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs * np.random.uniform(0.9, 1.1), label


rank = join_ranks()
if MENDED:
    torch.manual_seed(42 + rank)
else:
    torch.manual_seed(42)  # warning: same noise
train_one_epoch(make_ddp_model(), make_distributed_loader(NoisyData(*make_data().tensors), num_workers=2))
