import argparse

import torch
from diffusion import GaussianDiffusion
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--timesteps", type=int, default=10, help="few, for a quick trial")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()

torch.manual_seed(0)
angles = torch.rand(320) * 6.28
ring = torch.stack([angles.cos(), angles.sin()], 1)
denoiser = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))
diffusion = GaussianDiffusion(denoiser, args.timesteps)
optimizer = torch.optim.Adam(diffusion.parameters(), lr=args.lr)
for step, points in enumerate(DataLoader(ring, args.batch_size, shuffle=True)):
    loss = diffusion(points)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
