"""Run a long loop, and sample resident memory along it. Arguments: loop, iterations."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from meter import Channel, resident_mib
from torch import nn

SAMPLES = 200


def training() -> Iterator[None]:
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    while True:
        loss = nn.functional.mse_loss(model(torch.randn(4, 8)), torch.randn(4, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


@torch.no_grad()
def evaluation() -> Iterator[None]:
    """No optimizer ever marks the end of a step, and the running total links every batch to the one before."""
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).eval()
    total = torch.zeros(())
    while True:
        total += nn.functional.cross_entropy(model(torch.randn(32, 64)), torch.randint(10, (32,)))
        yield


@torch.no_grad()
def generation() -> Iterator[None]:
    """Each token comes from all before it. The window slides, so the loop itself needs constant memory."""
    model = nn.Sequential(nn.Embedding(500, 16), nn.Flatten(), nn.Linear(16 * 8, 500)).eval()
    window = torch.zeros(1, 8, dtype=torch.long)
    while True:
        token = torch.multinomial(model(window).softmax(-1), 1)
        window = torch.cat([window[:, 1:], token], dim=1)
        token.item()
        yield


def main(name: str, iterations: int) -> None:
    channel = Channel()
    torch.manual_seed(0)
    loop = {"training": training, "evaluation": evaluation, "generation": generation}[name]()
    samples = []
    for _ in range(SAMPLES):
        for _ in range(iterations // SAMPLES):
            next(loop)
        samples.append(resident_mib())
    channel.send(resident=samples)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
