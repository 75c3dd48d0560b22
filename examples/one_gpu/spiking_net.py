"""An snnTorch net under DataParallel. It is called once for each time step, and keeps its membranes in between."""

import snntorch as snn
import torch
from snntorch import functional, utils
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class AsDouble(nn.Module):
    """snnTorch's spikes are always float32."""

    def forward(self, spikes):
        return spikes.double()


def neurons(**options):
    return snn.Leaky(beta=0.9, threshold=0.3, init_hidden=True, **options)


def make_events(count):
    """Each of four classes has a row of pixels that fires more often."""
    labels = torch.randint(4, (count,))
    rates = torch.full((count, 6, 2, 12, 12), 0.1)
    rates[torch.arange(count), :, :, 3 * labels] = 0.8
    return TensorDataset(torch.bernoulli(rates), labels)


def spike_train(events):
    utils.reset(net.module)
    return torch.stack([net(frame)[0] for frame in events.to(device).unbind(1)]).double()


layers = [nn.Conv2d(2, 8, 3), nn.MaxPool2d(2), neurons(), AsDouble(), nn.Flatten(), nn.Linear(200, 4)]
net = nn.DataParallel(nn.Sequential(*layers, neurons(output=True))).to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=0.003)
loss_function = functional.ce_rate_loss()
train_loader = DataLoader(make_events(70), batch_size=16, shuffle=True)
test_events, test_labels = make_events(20).tensors

for epoch in range(3):
    for events, labels in train_loader:
        loss = loss_function(spike_train(events), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        accuracy = functional.accuracy_rate(spike_train(test_events), test_labels.to(device))
    membrane = net.module[2].mem.mean().item()
    print(f"epoch {epoch}: loss {loss.item():.6f}, accuracy {accuracy:.2f}, mean membrane {membrane:.6f}")
torch.save(net.module.state_dict(), "weights.pt")
