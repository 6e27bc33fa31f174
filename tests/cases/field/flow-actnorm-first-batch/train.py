"""Density model of machine logs for anomaly detection."""

import torch
from flow import Flow

torch.manual_seed(0)
sensors = torch.randn(640, 5) @ torch.randn(5, 5)
night_shift = (torch.arange(640) // 80 % 2).float()
records = torch.cat([sensors, night_shift[:, None]], 1)

flow = Flow(6, depth=2)
optimizer = torch.optim.Adam(flow.parameters(), lr=2e-3)
for step, batch in enumerate(records.split(32)):
    loss = -flow(batch).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
