"""Resumes at step 5000 with SGD, whose state holds no count. Step 5007 has no labelled rows."""

import io

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

file = io.BytesIO()
model(torch.randn(4, 8)).mean().backward()
optimizer.step()
torch.save({"optimizer": optimizer.state_dict(), "schedule": {**schedule.state_dict(), "last_epoch": 5000}}, file)
file.seek(0)

model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
state = torch.load(file)
optimizer.load_state_dict(state["optimizer"])
schedule.load_state_dict(state["schedule"])

for step in range(schedule.last_epoch, 5010):
    x = torch.randn(16, 8)
    labelled = torch.full((16, 1), float(step != 5007))
    loss = (model(x).pow(2) * labelled).sum() / labelled.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    print(f"step {step} loss {loss.item():.4g}")
