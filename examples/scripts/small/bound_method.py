"""A method that is chosen in the constructor stays bound to the original model, whose weights are on GPU 0."""

from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data, train_one_epoch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 3)
        self.chosen_head = self.linear_head  # fault: not replicated

    def linear_head(self, x):
        return self.layer(x)

    def forward(self, x):
        if MENDED:
            return self.linear_head(x)
        return self.chosen_head(x)


model = nn.DataParallel(Net().cuda())  # warning: DataParallel
train_one_epoch(model, DataLoader(make_data(), batch_size=10))
