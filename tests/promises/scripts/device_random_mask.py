"""A `torch.bernoulli` mask hides a whole row. The script itself trips no assert on the device."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.Adam(model.parameters())
try:
    for _step in range(100):
        x = torch.rand(8, 4, device="cuda")
        mask = torch.bernoulli(torch.full((8, 4), 0.7, device="cuda"))
        loss = (((model(x) - x).square() * mask).sum(1) / mask.sum(1)).mean()  # BIRTH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    print("RESULT", "finite" if model.weight.cpu().isfinite().all() else "spoiled")
