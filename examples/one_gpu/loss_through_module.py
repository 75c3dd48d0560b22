"""An autoencoder under DataParallel. Its loss is a method, which is called through `model.module`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def loss(self, x):
        """The codes of a batch should also be uncorrelated."""
        code = self.encoder(x + 0.1 * torch.randn_like(x))
        return F.mse_loss(self.decoder(code), x) + 0.01 * torch.corrcoef(code.T).square().mean()


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = torch.randn(300, 4, dtype=torch.float64) @ torch.randn(4, 32, dtype=torch.float64)
    model = nn.DataParallel(Autoencoder().double()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    best = float("inf")
    for epoch in range(4):
        model.train()
        for step, batch in enumerate(DataLoader(data[:250], batch_size=25, shuffle=True), start=1):
            (model.module.loss(batch.to(device)) / 2).backward()
            if step % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            error = F.mse_loss(model(data[250:].to(device)).cpu(), data[250:]).item()
        scheduler.step(error)
        print(f"epoch {epoch}: validation error {error:.6f}")
        if error < best:
            best = error
            torch.save(model.module.state_dict(), "weights.pt")

    model.module.load_state_dict(torch.load("weights.pt"))
    print(f"loss of the best weights {model.module.loss(data.to(device)).item():.6f}")


if __name__ == "__main__":
    main()
