"""Prune, then quantise, a bag-of-events classifier."""

import torch
import torch.nn.functional as F
from quant import QuantLinear
from torch import nn
from torch.nn.utils import prune

PRUNE_AT, QUANTISE_AT = 5, 10

torch.manual_seed(0)
events = torch.poisson(torch.full((320, 12), 0.8))
events[163] = 0
labels = (events[:, :6].sum(1) > events[:, 6:].sum(1)).long()
model = nn.Sequential(QuantLinear(12, 16), nn.GELU(), QuantLinear(16, 16), nn.GELU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step, (x, y) in enumerate(zip(events.split(16), labels.split(16), strict=False)):
    if step == PRUNE_AT:
        prune.ln_structured(model[2], "weight", amount=0.25, n=2, dim=0)
    if step == QUANTISE_AT:
        model[0].enabled = model[2].enabled = True
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
