"""Patch-level lesion screening with a focal loss."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)

labels = (torch.rand(256) < 0.25).float()
patches = torch.randn(256, 1, 12, 12) * 0.5
patches[:, :, 4:8, 4:8] += labels.view(-1, 1, 1, 1) * (1 + 4 * torch.rand(256, 1, 1, 1))
loader = DataLoader(TensorDataset(patches, labels), batch_size=16, shuffle=True)


class FocalLoss(nn.Module):
    def __init__(self, alpha, gamma):
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    def forward(self, logits, target):
        bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        prob = logits.sigmoid()
        p_true = prob * target + (1 - prob) * (1 - target)
        focus = (1 - p_true) ** self.gamma
        balance = self.alpha * target + (1 - self.alpha) * (1 - target)
        return (balance * focus * bce).mean()


model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 1))
criterion = FocalLoss(alpha=0.6, gamma=0.5)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4 * len(loader))

step = 0
for _epoch in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x).squeeze(1), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        print(f"step {step} loss {loss.item():.5f}")
        step += 1
