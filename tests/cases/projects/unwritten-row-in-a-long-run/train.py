import copy
import time

import torch
from torch import nn

torch.manual_seed(0)
table = torch.empty(4, 8)
table[:3] = torch.randn(3, 8)  # The last row is never written.
table.numpy()[3] = float("nan")  # What that memory happens to hold.
net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
average = copy.deepcopy(net).requires_grad_(False)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(400):
    loss = net(table[3 if step == 399 else step % 3]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        for old, new in zip(average.parameters(), net.parameters(), strict=False):
            old.mul_(0.99).add_(new, alpha=0.01)
    if step % 40 == 39:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.01)  # So that the run outlasts the first 3 seconds.
