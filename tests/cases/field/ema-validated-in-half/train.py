"""Classify thermal camera patches, validating with averaged weights."""

import torch
import torch.nn.functional as F
from engine import Average, validate
from torch import nn


def patches(count):
    labels = torch.randint(2, (count,))
    return 400 * torch.randn(count, 1, 8, 8) + 300 * labels.view(-1, 1, 1, 1), labels


torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)
)
average = Average(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
held_out = patches(32)

for step in range(50):
    images, labels = patches(16)
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
    print(f"step {step} loss {loss.item():.4f}")
    if step % 10 == 9:
        print(f"validation loss {validate(average.model, *held_out):.4f}")
