"""AdamW with an absurd learning rate. The script already clips its gradients."""

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 10))
optimizer = torch.optim.AdamW(net.parameters(), lr=500.0, weight_decay=0.1)
for step in range(30):
    loss = nn.functional.cross_entropy(net(torch.randn(16, 8)), torch.randint(10, (16,)))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
