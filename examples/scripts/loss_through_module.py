"""An autoencoder under DDP. Its loss is a method, and is called through `model.module`, so no gradient is synced.

Start it with: torchrun --nproc_per_node 2 loss_through_module.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 16), nn.ReLU())
        self.decoder = nn.Linear(16, 64)

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def loss(self, x):
        code = self.encoder(x)
        return F.mse_loss(self.decoder(code), x) + 0.01 * code.abs().mean()


def main():
    dist.init_process_group("nccl")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)

    data = torch.rand(2000, 64, generator=torch.Generator().manual_seed(0))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=50, sampler=sampler, pin_memory=True)
    model = DistributedDataParallel(Autoencoder().to(device), device_ids=[device])
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()

    for epoch in range(50):
        sampler.set_epoch(epoch)
        for batch in loader:
            with torch.autocast("cuda"):
                loss = model.module.loss(batch.to(device, non_blocking=True))  # fault: model.module
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), "autoencoder.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
