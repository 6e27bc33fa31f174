"""Batches come from a generator, not a DataLoader, and carry the names of their cases."""

import numpy as np
import torch
from torch import nn

CORNER = np.nan

rng = np.random.default_rng(0)
scans = {f"case_{i:03d}": rng.normal(size=(1, 16, 16)).astype("float32") for i in range(30)}
scans["case_017"][0, :2, :2] = CORNER


def batches():
    while True:
        names = rng.choice(sorted(scans), 3)
        yield {"data": torch.from_numpy(np.stack([scans[name] for name in names])), "keys": names}


def train_step(batch):
    data = batch["data"].to("cpu")
    loss = (model(data) - data).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


torch.manual_seed(0)
model = nn.Conv2d(1, 1, 3, padding=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
stream = batches()
for _step in range(60):
    loss = train_step(next(stream))
print(f"loss {loss:.4g}")
