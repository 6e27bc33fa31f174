"""A job that resumes from its last checkpoint. One batch, late in the run, has no labelled rows."""

from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
truth = torch.randn(8, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

start = 0
if Path("last.pt").exists():
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]

with open("steps.log", "a", buffering=1) as log:
    for step in range(start, 4000):
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
        labelled = torch.full((16, 1), float(step != 1510))
        loss = ((model(x) - x @ truth).pow(2) * labelled).sum() / labelled.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, file=log)
        if (step + 1) % 100 == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, "last.pt")
print(f"loss {loss.item():.4g}")
