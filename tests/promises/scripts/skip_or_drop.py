"""Step 3 has an infinite loss, which `--by-hand` drops; the other arguments name the set-ups to train."""

import hashlib
import random
import sys

import numpy
import torch
from torch import nn


class Noisy(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.numpy_dice, self.python_dice = shape, numpy.random.default_rng(0), random.Random(0)

    def forward(self, x):
        if self.shape == "numpy-generator":
            return x * float(self.numpy_dice.uniform(0.5, 1))
        if self.shape == "python-generator":
            return x * self.python_dice.uniform(0.5, 1)
        if self.shape == "global-generators":
            return x * random.random() * numpy.random.rand()
        return x


class Muon(torch.optim.Optimizer):
    """As in the reference Muon, a missing gradient becomes zeros."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            momentum.lerp_(p.grad, 0.05)
            p.mul_(0.999).sub_(momentum.sign(), alpha=0.01)


class Sam(torch.optim.Optimizer):
    """As in the usual SAM, it takes the norm of all gradients."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters if p.grad is not None]).norm()
        for p in parameters:
            p.sub_(0.01 * p.grad / norm)


def train(shape, by_hand):
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), Noisy(shape), nn.Linear(8, 1))
    parameters = list(model.parameters())
    kind = {"muon": Muon, "sam": Sam}.get(shape)
    optimizer = kind(parameters, {"lr": 0.01}) if kind else torch.optim.AdamW(parameters, lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    averages = [p.detach().clone() for p in parameters]

    def update_averages(*_):
        for average, p in zip(averages, parameters, strict=False):
            average.lerp_(p.detach(), 0.1)

    if shape == "average-in-hook":
        optimizer.register_step_post_hook(update_averages)
    for step in range(8):
        x, count = torch.randn(8, 4), torch.tensor(0.0 if step == 3 else 8.0)
        optimizer.zero_grad()
        (model(x).pow(2).sum() / count).backward()
        if not (by_hand and step == 3):
            optimizer.step()
        schedule.step()
    state = b"".join(tensor.detach().numpy().tobytes() for tensor in parameters + averages)
    print("RESULT", shape, hashlib.sha256(state).hexdigest()[:8], torch.rand(1).item())


for name in sys.argv[1:]:
    if name != "--by-hand":
        train(name, "--by-hand" in sys.argv)
