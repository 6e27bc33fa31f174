"""A small transformer whose batch at the given step has a sequence with no token to score."""

from __future__ import annotations

import sys

import torch
from torch import nn

FAILING_STEP = int(sys.argv[1])

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(100, 64), *blocks, nn.Linear(64, 100))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in range(FAILING_STEP + 1000):
    tokens, scored = torch.randint(100, (4, 17)), torch.ones(4, 16)
    scored[1] = step != FAILING_STEP
    losses = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
    loss = ((losses * scored).sum(1) / scored.sum(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
