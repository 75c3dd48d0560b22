"""DataParallel gathers tensors, and cannot gather a Python number."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data


class Net(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        activity = logits.detach().abs().mean(1)
        return logits, activity if MENDED else activity.mean().item()  # fault: cannot be gathered


model = nn.DataParallel(Net(8, 3).cuda())  # warning: DataParallel
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs, labels in DataLoader(make_data(), batch_size=10):
    logits, activity = model(inputs)
    nn.functional.cross_entropy(logits, labels.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
