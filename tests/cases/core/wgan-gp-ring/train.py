"""WGAN-GP on a ring of Gaussians."""

import math

import torch
from torch import nn

torch.manual_seed(7)
BATCH, LATENT = 16, 4

generator = nn.Sequential(nn.Linear(LATENT, 32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 1))
opt_g = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.9))


def sample_real(count):
    angle = torch.randint(8, (count,)) * math.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], dim=1) + 0.05 * torch.randn(count, 2)


def gradient_penalty(real, fake):
    mix = torch.rand(len(real), 1)
    points = torch.lerp(real, fake, mix).requires_grad_()
    (grads,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
    slope = torch.sqrt(grads.square().sum(dim=1))
    return (slope - 1).square().mean()


for step in range(60):
    real = sample_real(BATCH)
    fake = generator(torch.randn(BATCH, LATENT)).detach()
    critic_loss = critic(fake).mean() - critic(real).mean() + 10 * gradient_penalty(real, fake)
    opt_c.zero_grad()
    critic_loss.backward()
    opt_c.step()

    generator_loss = -critic(generator(torch.randn(BATCH, LATENT))).mean()
    opt_g.zero_grad()
    generator_loss.backward()
    opt_g.step()
    print(f"step {step} loss {critic_loss.item():.4f} generator {generator_loss.item():.4f}")
