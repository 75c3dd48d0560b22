"""A batch that is already on the GPU cannot be pinned."""

from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toy import MENDED, make_data, train_one_epoch

inputs, labels = make_data().tensors
if not MENDED:
    inputs = inputs.cuda()  # fault: data on a GPU
loader = DataLoader(TensorDataset(inputs, labels), batch_size=10, pin_memory=True)
train_one_epoch(nn.Linear(8, 3).cuda(), loader)
