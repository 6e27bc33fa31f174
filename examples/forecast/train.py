"""Train a forecaster of electricity use. It goes on from its checkpoint, if there is one."""

import random
import tomllib
from pathlib import Path

import numpy as np
import torch
from model import Forecaster
from torch.utils.data import DataLoader, Dataset


class Days(Dataset):
    """Each day of each meter, with the hours before it."""

    def __init__(self, folder, context_hours):
        self.context_hours = context_hours
        self.readings = {path: torch.from_numpy(np.load(path)) for path in sorted(Path(folder).glob("*.npy"))}
        self.days = [
            (path, hour) for path, readings in self.readings.items() for hour in range(context_hours, len(readings), 24)
        ]

    def __len__(self):
        return len(self.days)

    def __getitem__(self, index):
        path, hour = self.days[index]
        readings = self.readings[path]
        past, future = readings[hour - self.context_hours : hour], readings[hour : hour + 24]
        return {"file": str(path), "day": hour // 24, "past": past, "future": future}


config = tomllib.loads(Path("config.toml").read_text())
torch.manual_seed(config["seed"])
dataset = Days(config["data"], config["context_hours"])
model = Forecaster(config["context_hours"], config["width"])
optimizer = torch.optim.AdamW(model.parameters(), lr=config["learning_rate"])

step, checkpoint = 0, Path(config["checkpoint"])
checkpoint.parent.mkdir(exist_ok=True)
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]

shuffler = random.Random(config["seed"])
order = [index for _ in range(config["epochs"]) for index in shuffler.sample(range(len(dataset)), len(dataset))]
loader = DataLoader(dataset, config["batch_size"], sampler=order[step * config["batch_size"] :])
for batch in loader:
    loss = (model(batch["past"]) - batch["future"]).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if step % config["save_every"] == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
        print(f"step {step}  loss {loss.item():.3f}")
print(f"finished after {step} steps")
