"""A Hebbian layer, trained without an optimizer. CUDA is the default tensor type, so its DataLoader workers crash."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

torch.set_default_tensor_type(torch.cuda.FloatTensor)  # fault: global default


class Patches(Dataset):
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        patch = torch.randn(36)
        return patch - patch.mean()


class Trainer:
    """Each patch pulls the unit that responds most towards itself."""

    def __init__(self, units, rate):
        self.weights = torch.randn(units, 36)
        self.rate = rate

    def step(self, patches):
        responses = patches @ self.weights.T
        winners = F.one_hot(responses.argmax(1), len(self.weights)).float()
        decay = (winners * responses).sum(0)[:, None] * self.weights
        self.weights += self.rate * (winners.T @ patches - decay)

    def fit(self, loader, epochs):
        for epoch in range(epochs):
            for patches in loader:
                self.step(patches)
            print(f"epoch {epoch}: mean norm {self.weights.norm(dim=1).mean():.3f}")


if __name__ == "__main__":
    trainer = Trainer(units=64, rate=0.002)
    trainer.fit(DataLoader(Patches(), batch_size=100, num_workers=4), epochs=200)
    torch.save(trainer.weights, "filters.pt")
