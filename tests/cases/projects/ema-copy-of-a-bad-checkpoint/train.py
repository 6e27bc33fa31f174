"""Fine-tunes weights whose batch-norm statistics hold one NaN. Only the averaged copy is evaluated."""

import copy
import tempfile
from pathlib import Path

import torch
from torch import nn

STORED_VARIANCE = float("nan")


def build():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))


torch.manual_seed(0)
folder = Path(tempfile.mkdtemp())
released = build().state_dict()
released["1.running_var"][3] = STORED_VARIANCE
torch.save(released, folder / "released.pt")

model = build()
model.load_state_dict(torch.load(folder / "released.pt"))
average = copy.deepcopy(model).eval().requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for _step in range(12):
    x = torch.randn(16, 8)
    loss = (model(x) - x[:, :1]).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    pairs = [
        (a, b)
        for a, b in zip(average.state_dict().values(), model.state_dict().values(), strict=False)
        if a.is_floating_point()
    ]
    torch._foreach_lerp_([a for a, _ in pairs], [b for _, b in pairs], 0.1)

with torch.no_grad():
    print(f"score {average(torch.randn(16, 8)).mean().item():.4g}")
