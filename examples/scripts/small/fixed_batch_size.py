"""Under DataParallel, `forward` sees only a part of the batch."""

from torch import nn
from torch.utils.data import DataLoader
from toy import MENDED, make_data, train_one_epoch

BATCH_SIZE = 10


class Net(nn.Linear):
    def forward(self, x):
        rows = len(x) if MENDED else BATCH_SIZE
        x = x.view(rows, 8)  # fault: fails under DataParallel
        return super().forward(x)


model = nn.DataParallel(Net(8, 3).cuda())  # warning: DataParallel
train_one_epoch(model, DataLoader(make_data(), batch_size=BATCH_SIZE))
