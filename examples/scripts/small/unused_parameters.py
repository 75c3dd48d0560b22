"""DDP waits for a gradient of every parameter, also of a layer that `forward` never calls."""

from torch import nn
from toy import MENDED, join_ranks, make_data, make_distributed_loader, train_one_epoch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(8, 3)
        self.pretraining_head = nn.Linear(8, 8)  # fault: unused parameters

    def forward(self, x):
        return self.classifier(x)


join_ranks()
model = Net().cuda()
if MENDED:
    model.pretraining_head.requires_grad_(False)
train_one_epoch(nn.parallel.DistributedDataParallel(model), make_distributed_loader(make_data()))
