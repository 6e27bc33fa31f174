"""AdamW with eps=0 meets a zero gradient; the argument is fused or foreach."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Embedding(8, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters(), eps=0.0, **{sys.argv[1]: True})
for _step in range(3):
    loss = model(torch.arange(4).cuda()).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
