"""A model that returns its loss gives DataParallel one number from each GPU."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data


class Net(nn.Linear):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


model = nn.DataParallel(Net(8, 3).cuda())  # warning: DataParallel
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(make_data(), batch_size=10):
    loss = model(*batch)
    if MENDED:
        loss = loss.mean()
    loss.backward()  # fault: cannot be gathered
    optimizer.step()
    optimizer.zero_grad()
