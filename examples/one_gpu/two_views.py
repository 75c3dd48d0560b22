"""SimCLR on 3D scans. The dataset makes two views of each scan, on the GPU."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
device = "cuda" if torch.cuda.is_available() else "cpu"


class TwoViews(Dataset):
    def __init__(self, count):
        self.scans = F.interpolate(torch.rand(count, 1, 3, 3, 3), 10, mode="trilinear")

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, index):
        scans = self.scans[index].to(device).expand(2, -1, -1, -1, -1)
        matrices = torch.eye(3, 4, device=device) + 0.1 * torch.randn(2, 3, 4, device=device)
        first, second = F.grid_sample(scans, F.affine_grid(matrices, scans.shape, False), align_corners=False)
        return first, second


layers = [nn.Conv3d(1, 8, 3, bias=False), nn.BatchNorm3d(8), nn.ReLU(), nn.AvgPool3d(4), nn.Flatten()]
encoder = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(64, 16)).to(device)
log_scale = nn.Parameter(torch.tensor(1.0, device=device))
optimizer = torch.optim.SGD([*encoder.parameters(), log_scale], lr=0.02, momentum=0.9)
loader = DataLoader(TwoViews(46), batch_size=11, shuffle=True)

for epoch in range(3):
    losses = []
    for first, second in loader:
        similarities = F.normalize(encoder(first)) @ F.normalize(encoder(second)).T
        loss = F.cross_entropy(similarities * log_scale.exp(), torch.arange(len(first), device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.6f}, scale {log_scale.exp().item():.6f}")
torch.save(encoder.state_dict() | {"log_scale": log_scale}, "weights.pt")
