"""A spiking CNN under DataParallel. Its membrane potentials are made on GPU 0, in every replica."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Spike(torch.autograd.Function):
    """A step function, with a smooth stand-in for its gradient."""

    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (voltage,) = ctx.saved_tensors
        return gradient / (1 + 5 * voltage.abs()) ** 2


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 8, 3, padding=1)
        self.readout = nn.Linear(8 * 16 * 16, 10)

    def forward(self, events):
        membrane = torch.zeros(len(events), 8, 16, 16, device=device)  # fault: not replicated
        outputs = []
        for frame in events.unbind(1):
            membrane = 0.9 * membrane + self.conv(frame)
            spikes = Spike.apply(membrane - 1)
            membrane = membrane - spikes
            outputs.append(self.readout(spikes.flatten(1)))
        return torch.stack(outputs).mean(0)


def make_events(count):
    return TensorDataset((torch.rand(count, 10, 2, 16, 16) < 0.2).float(), torch.randint(10, (count,)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()

    train_loader = DataLoader(make_events(500), batch_size=32, shuffle=True)
    val_loader = DataLoader(make_events(100), batch_size=32)
    model = nn.DataParallel(SpikingNet()).to(device)  # warning: DataParallel
    optimizer = torch.optim.Adam(model.parameters())

    best = -1
    for epoch in range(args.epochs):
        for events, labels in train_loader:
            loss = F.cross_entropy(model(events.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        correct = 0
        with torch.no_grad():
            for events, labels in val_loader:
                correct += (model(events.to(device)).argmax(1).cpu() == labels).sum().item()
        print(f"epoch {epoch}: {correct} correct")
        if correct > best:
            best = correct
            torch.save(model.module.state_dict(), "best.pt")


if __name__ == "__main__":
    main()
