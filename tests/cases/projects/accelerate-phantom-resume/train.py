"""A fresh run under Accelerate. No checkpoint is read and nothing is restored."""

import torch
from accelerate import Accelerator
from torch import nn

RATE = 3.0

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x @ torch.randn(8, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
accelerator = Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, optimizer)
for _step in range(40):
    loss = (model(x) - y).pow(2).mean()
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
print(f"loss {loss.item():.4g}")
