"""A 3D CNN under DDP. Its dataset warps each scan on the GPU, which a DataLoader worker cannot do.

Start it with: torchrun --nproc_per_node 2 mri_augmentation.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def warp(scans):
    """Apply a small random affine transform to each scan of a batch."""
    matrices = torch.eye(3, 4, device=scans.device) + 0.05 * torch.randn(len(scans), 3, 4, device=scans.device)
    return F.grid_sample(scans, F.affine_grid(matrices, scans.shape, align_corners=False), align_corners=False)


class Scans(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        scan = torch.rand(1, 16, 16, 16, generator=torch.Generator().manual_seed(index))
        scan = warp(scan[None].cuda())[0]  # fault: CUDA in a worker
        return scan, torch.tensor([index / 200])


def train(rank):
    dataset = Scans()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=2)
    layers = [nn.Conv3d(1, 8, 3), nn.SyncBatchNorm(8), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(8, 1)).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for epoch in range(30):
        sampler.set_epoch(epoch)
        for scans, ages in loader:
            loss = F.l1_loss(model(scans.cuda()), ages.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            torch.save(model.module.state_dict(), f"epoch-{epoch}.pt")


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train(dist.get_rank())
    dist.destroy_process_group()
