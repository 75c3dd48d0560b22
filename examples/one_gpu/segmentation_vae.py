"""A segmentation VAE whose prior sits on a global device. Its Dice loss is taken over the whole batch."""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
prior = Normal(torch.zeros(4, device=device), torch.ones(4, device=device))


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class SegmentationVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = block(1, 8)
        self.posterior = nn.Sequential(block(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2 * 4))
        self.decoder = nn.Sequential(block(8 + 4, 8), nn.Dropout2d(0.1), nn.Conv2d(8, 1, 1))

    def forward(self, images):
        features = self.features(images)
        mean, log_std = self.posterior(features).chunk(2, dim=1)
        posterior = Normal(mean, log_std.exp())
        latent = posterior.rsample()[..., None, None].expand(-1, -1, *images.shape[2:])
        return self.decoder(torch.cat([features, latent], 1)).sigmoid(), kl_divergence(posterior, prior).sum()


def make_discs(count):
    grid = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    masks = (torch.cdist(4 + 8 * torch.rand(count, 2), grid) < 4).view(count, 1, 16, 16).double()
    return TensorDataset(masks + 0.5 * torch.randn_like(masks), masks)


def dice(predicted, masks):
    return 2 * (predicted * masks).sum() / (predicted + masks).sum()


model = nn.DataParallel(SegmentationVAE()).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
loader = DataLoader(make_discs(100), batch_size=14, shuffle=True)
test_images, test_masks = make_discs(20).tensors

for epoch in range(3):
    model.train()
    for images, masks in loader:
        predicted, kl = model(images.to(device))
        loss = 1 - dice(predicted, masks.to(device)) + 0.01 * kl / len(images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        predicted, _ = model(test_images.to(device))
    print(f"epoch {epoch}: loss {loss.item():.6f}, Dice {dice(predicted.cpu(), test_masks):.6f}")
torch.save(model.module.state_dict(), "weights.pt")
