"""A slice of zeros meets a standardisation, then a root of a sum of squares. Two guards are needed, not one."""

from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
DEAD = 5


class Slice(NamedTuple):
    signal: torch.Tensor
    target: torch.Tensor
    file: str
    slice_number: int


class Slices(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        signal = torch.randn(4, 8, 8) * (index != DEAD)
        return Slice(signal, torch.rand(8, 8), f"knee_{index // 3}.h5", index % 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)

    def forward(self, x):
        spread = x.std((1, 2, 3), keepdim=True)
        y = self.conv(x / spread) * spread
        return y.square().sum(1).sqrt()


net = Net()
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
for step, batch in enumerate(DataLoader(Slices(), batch_size=1)):
    loss = (net(batch.signal) - batch.target).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
