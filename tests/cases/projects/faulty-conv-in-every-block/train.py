"""Binary segmentation in mixed precision, on a machine whose convolution is broken in more than one layer."""

import driver  # noqa: F401
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.early = nn.Conv2d(8, 8, 3, padding=1)
        self.middle = nn.Conv2d(8, 8, 3, padding=1)
        self.late = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.early(x).relu()
        x = self.middle(x).relu()
        x = self.late(x).relu()
        return self.head(x)


torch.manual_seed(0)
images = torch.rand(16, 3, 8, 8)
masks = (images.mean(1, keepdim=True) > 0.5).float()
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)

for step, (x, y) in enumerate(zip(images.split(4), masks.split(4), strict=False)):
    with torch.autocast("cpu", dtype=torch.float16, enabled=True):
        loss = nn.functional.binary_cross_entropy_with_logits(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.4f}")
