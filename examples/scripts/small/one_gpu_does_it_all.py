"""DataParallel spreads only calls of the wrapper. Through `model.module`, GPU 1 gets no work."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data

model = nn.DataParallel(nn.Linear(8, 3).cuda())  # warning: DataParallel
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in DataLoader(make_data(), batch_size=10):
    if MENDED:
        logits = model(inputs)
    else:
        logits = model.module(inputs.cuda())  # warning: model.module
    nn.functional.cross_entropy(logits, labels.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
