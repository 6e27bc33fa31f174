"""A job that resumes from its newest checkpoint and keeps the last two."""

import tomllib
from pathlib import Path

import torch
from torch import nn

config = tomllib.loads(Path(__file__).with_name("job.toml").read_text())
out = Path("out")
out.mkdir(exist_ok=True)

torch.manual_seed(0)
x = torch.randn(512, 8)
y = x @ torch.randn(8, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, config["decay_every"], config["decay_rate"])

start = 0
saved = sorted(out.glob("step-*.pt"))
if saved:
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    schedule.load_state_dict(state["schedule"])
    start = state["step"]

for step in range(start, config["steps"]):
    rows = slice(step % 16 * 32, step % 16 * 32 + 32)
    loss = (model(x[rows]) - y[rows]).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if (step + 1) % 50 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "schedule": schedule.state_dict()}
        torch.save({**state, "step": step + 1, "loss": loss.item()}, out / f"step-{step + 1:05d}.pt")
        for old in sorted(out.glob("step-*.pt"))[:-2]:
            old.unlink()
        print(f"step {step + 1} loss {loss.item():.4g}")
