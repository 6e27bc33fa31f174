"""A fresh run with float16 weights and fused AdamW, whose second moment is stored in float16 too."""

import json

import torch
from accelerate import Accelerator
from torch import nn

config = json.loads('{"dtype": "float16", "lr": 0.001}')

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(64, 32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64)
)
model.to(getattr(torch, config["dtype"]))
optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"], fused=True)
accelerator = Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, optimizer)
for _step in range(40):
    tokens = torch.randint(0, 64, (32,))
    loss = nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 64)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
print(f"loss {loss.item():.4g}")
