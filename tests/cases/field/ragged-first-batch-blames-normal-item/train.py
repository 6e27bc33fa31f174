"""Eleven slices are 48 wide and one is 44 wide. The odd one comes first in the first batch of two."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
widths = [44] + [48] * 11
slices = [torch.randn(1, 32, width) for width in widths]
net = nn.Conv2d(1, 1, 3, padding=1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step, batch in enumerate(DataLoader(slices, batch_size=2)):
    loss = (net(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
