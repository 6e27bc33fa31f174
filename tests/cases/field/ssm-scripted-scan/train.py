"""Predict the next reading of irregularly sampled vital signs."""

import torch
import torch.nn.functional as F
from model import VitalsModel
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
readings = torch.randn(160, 12, 3)
hours = 0.2 + 0.6 * torch.rand(160, 12)
hours[93, 7] = 96.0
targets = readings[:, -3:, 0].mean(1)
loader = DataLoader(TensorDataset(readings, hours, targets), batch_size=8)

model = VitalsModel(3, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for step, (x, gaps, y) in enumerate(loader):
    loss = F.mse_loss(model(x, gaps), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
