"""What `forward` assigns to `self` is assigned on a replica. The penalty stays 0, and no error is raised."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data


class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.penalty = 0

    def forward(self, x):
        logits = super().forward(x)
        self.penalty = logits.square().mean(1)  # fault: lost on the replica
        return logits, self.penalty


model = nn.DataParallel(Net().cuda())  # warning: DataParallel
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in DataLoader(make_data(), batch_size=10):
    logits, penalty = model(inputs)
    if not MENDED:
        penalty = model.module.penalty
    losses = nn.functional.cross_entropy(logits, labels.cuda(), reduction="none") + penalty
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
