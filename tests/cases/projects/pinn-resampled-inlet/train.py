"""Steady heat flow in a plate that is heated through a short strip of one edge."""

import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(1)
torch.manual_seed(0)


def edge_points(count):
    along, side = rng.random(count), rng.integers(0, 4, count)
    x = np.where(side < 2, side, along)
    y = np.where(side < 2, along, side - 2)
    return np.stack([x, y], 1)


class Problem:
    def resample(self):
        self.interior = torch.tensor(rng.random((96, 2)), dtype=torch.float32, requires_grad=True)
        edge = edge_points(40)
        heated = np.isclose(edge[:, 0], 0) & (np.abs(edge[:, 1] - 0.5) < 0.1)
        self.inlet = torch.tensor(edge[heated], dtype=torch.float32)
        self.wall = torch.tensor(edge[~heated], dtype=torch.float32)

    def losses(self, net):
        (slope,) = torch.autograd.grad(net(self.interior).sum(), self.interior, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slope[:, i].sum(), self.interior, create_graph=True)[0][:, i] for i in range(2)
        )
        return {
            "pde": laplacian.square().mean(),
            "inlet": (net(self.inlet) - 1).square().mean(),
            "wall": net(self.wall).square().mean(),
        }


net = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
problem = Problem()
for step in range(80):
    if step % 5 == 0:
        problem.resample()
    loss = sum(problem.losses(net).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
