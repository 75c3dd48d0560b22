"""vae_prior.py, mended: the prior's mean is a buffer, which moves with the model.

Start it with: accelerate launch vae_prior_mended.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 2 * 8)
        self.decoder = nn.Linear(8, 64)
        self.register_buffer("prior_mean", torch.zeros(8))

    def forward(self, images):
        mean, log_std = self.encoder(images).chunk(2, dim=1)
        posterior = Normal(mean, log_std.exp())
        errors = F.binary_cross_entropy_with_logits(self.decoder(posterior.rsample()), images, reduction="none")
        return errors.sum(1) + kl_divergence(posterior, Normal(self.prior_mean, 1.0)).sum(1)


def main():
    accelerator = Accelerator()
    images = torch.rand(1200, 64, generator=torch.Generator().manual_seed(0))
    train_loader = DataLoader(images[:1000], batch_size=32, shuffle=True)
    val_loader = DataLoader(images[1000:], batch_size=32)
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, train_loader, val_loader = accelerator.prepare(model, optimizer, train_loader, val_loader)

    for epoch in range(100):
        for batch in train_loader:
            accelerator.backward(model(batch).mean())
            optimizer.step()
            optimizer.zero_grad()

        losses = []
        with torch.no_grad():
            for batch in val_loader:
                losses.append(accelerator.gather_for_metrics(model(batch)))
        accelerator.print(f"epoch {epoch}: validation loss {torch.cat(losses).mean():.2f}")
    accelerator.save_state("checkpoint")


if __name__ == "__main__":
    main()
