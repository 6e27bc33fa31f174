"""Spiking classifier for rate-coded inputs."""

import torch
import torch.nn.functional as F
from neurons import LeakyNeurons
from torch import nn

torch.manual_seed(0)
TIMESTEPS, INPUTS, CLASSES = 8, 20, 4
rates = torch.rand(CLASSES, INPUTS) * 0.5


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapse = nn.Linear(INPUTS, 24)
        self.neurons = LeakyNeurons(decay=0.8, threshold=0.5)
        self.readout = nn.Linear(24, CLASSES)

    def forward(self, events):
        return self.readout(self.neurons(self.synapse(events)).mean(1))


model = SpikingNet()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(50):
    labels = torch.randint(CLASSES, (8,))
    events = torch.bernoulli(rates[labels][:, None].expand(-1, TIMESTEPS, -1))
    loss = F.cross_entropy(model(events), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")

print(f"synapse weight norm {model.synapse.weight.norm().item():.3f}")
