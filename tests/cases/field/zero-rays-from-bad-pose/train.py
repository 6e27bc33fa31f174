"""Rays are cast from one camera a step. Camera 4 has a rotation of zeros, as a failed pose estimate leaves it."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
cameras = np.tile(np.eye(4, dtype=np.float32), (6, 1, 1))
cameras[:, 2, 3] = 4
cameras[4, :3, :3] = 0
cameras = torch.tensor(cameras)
field = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(field.parameters(), 1e-3)


def shade(bundle):
    starts, headings = bundle
    unit = headings / headings.norm(dim=-1, keepdim=True)
    return field(torch.cat([starts, unit], -1))


for step in range(12):
    camera = cameras[step % 6]
    pixels = torch.cat([torch.rand(32, 2) - 0.5, -torch.ones(32, 1)], -1)
    headings = pixels @ camera[:3, :3].T
    bundle = torch.stack([camera[:3, 3].expand(32, 3), headings])
    loss = (shade(bundle) - 0.5).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
