"""A healthy run on batches of 200 MiB, with 330 MiB of room, as `ulimit -v` would give."""

import resource
from pathlib import Path

import numpy
import torch

torch.manual_seed(0)
model = torch.nn.Linear(1024, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
model(torch.ones(1, 1024)).sum().backward()
optimizer.step()
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (330 << 20),) * 2)
for _step in range(4):
    optimizer.zero_grad()
    model(torch.from_numpy(numpy.ones((51200, 1024), "f"))).pow(2).mean().backward()
    optimizer.step()
print("RESULT", model.bias.item())
