import torch
from scan import parallel_scan
from torch import nn


class StateSpace(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_rate = nn.Parameter(torch.linspace(-2.0, 0.5, width))
        self.drive = nn.Linear(width, width)

    def forward(self, x, gaps):
        return x + parallel_scan(gaps, -self.log_rate.exp(), self.drive(x))


class VitalsModel(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.embed = nn.Linear(channels, width)
        self.mixer = StateSpace(width)
        self.head = nn.Linear(width, 1)

    def forward(self, readings, gaps):
        return self.head(self.mixer(self.embed(readings).tanh(), gaps)[:, -1]).squeeze(-1)
