"""A script for one GPU. It works, but its model could not run on a second."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data, train_one_epoch


class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        if MENDED:
            self.register_buffer("scale", torch.linspace(1, 2, 8))
        else:
            self.scale = torch.linspace(1, 2, 8).cuda()  # fault: tied to one GPU

    def forward(self, x):
        return super().forward(x * self.scale)


train_one_epoch(Net().cuda(), DataLoader(make_data(), batch_size=10))
