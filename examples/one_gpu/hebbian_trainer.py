"""A Hebbian layer that changes its weights in `forward`, and then a linear probe. Workers augment the samples."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_default_dtype(torch.float64)


class Bars(Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, index):
        image = 0.1 * torch.randn(1, 8, 8) + np.random.normal(scale=0.05)
        image[0, :, 2 * (index % 3) + random.randrange(2)] += 1
        return image, index % 3


class HebbianConv(nn.Module):
    """Each patch pulls the filter that responds most towards itself."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 12, 3, bias=False).requires_grad_(False)

    def forward(self, images):
        responses = self.conv(images)
        if self.training:
            patches = F.unfold(images, 3).mT.flatten(0, 1)
            winners = F.one_hot(responses.argmax(1).flatten(), 12).to(patches)
            means = winners.T @ patches / winners.sum(0).clamp(min=1)[:, None]
            self.conv.weight.lerp_(means.view_as(self.conv.weight), 0.1)
        return responses.relu()


class Trainer:
    def __init__(self):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        probe = [nn.BatchNorm2d(12), nn.Flatten(), nn.Dropout(0.3), nn.Linear(12 * 36, 3)]
        self.model = nn.Sequential(HebbianConv(), nn.Sequential(*probe)).to(self.device)
        self.optimizer = torch.optim.SGD(self.model[1].parameters(), lr=0.02, momentum=0.9)

    def fit(self, loader, epochs):
        for epoch in range(epochs):
            self.model[0].train(epoch < 2)
            total = 0
            for images, labels in loader:
                loss = F.cross_entropy(self.model(images.to(self.device)), labels.to(self.device))
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.6f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = Trainer()
    trainer.fit(DataLoader(Bars(), batch_size=20, shuffle=True, num_workers=2), epochs=3)
    torch.save(trainer.model.state_dict(), "weights.pt")
