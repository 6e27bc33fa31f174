"""Resumes a segmenter from the checkpoint of a mixed-precision run whose forward pass had been NaN."""

import tempfile
from pathlib import Path

import torch
from torch import nn


def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 1))


def write_old_checkpoint(path):
    """The scaler skipped every update, so the weights are fine. It does not protect the running statistics."""
    state = build().state_dict()
    state["1.running_mean"] = torch.full((8,), float("nan"))
    state["1.running_var"] = torch.full((8,), float("nan"))
    torch.save(state, path)


@torch.no_grad()
def dice(model, images, masks):
    found = (model.eval()(images).sigmoid() > 0.5).float()
    model.train()
    return 2 * (found * masks).sum() / (found + masks).sum()


torch.manual_seed(0)
images = torch.rand(32, 3, 8, 8)
masks = (images[:, :1] > 0.5).float()
model = build()
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "last.pt"
    write_old_checkpoint(path)
    model.load_state_dict(torch.load(path))
optimizer = torch.optim.Adam(model.parameters(), 3e-2)

for epoch in range(3):
    for x, y in zip(images.split(4), masks.split(4), strict=False):
        loss = nn.functional.binary_cross_entropy_with_logits(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.3f} dice {dice(model, images, masks):.3f}")
