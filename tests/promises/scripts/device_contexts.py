"""The model is called inside a context that decides how it runs. Step 2 divides 0 by 0 for one sample."""

import sys

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(0)


class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x, x)


if sys.argv[1] == "kernel":
    model, x = Attention(8, 8).cuda(), torch.rand(4, 2, 16, 8, device="cuda")

    def context():
        return sdpa_kernel(SDPBackend.MATH)
else:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(40))).cuda()
    x = torch.rand(4, 2, 4096, 16, device="cuda")
    context = torch.autograd.graph.save_on_cpu
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    counts = torch.tensor([1.0, step != 2, 1.0, 1.0]).cuda()
    optimizer.zero_grad()
    with context():
        output = model(x)
    (output.mean((1, 2, 3)) * counts / counts).mean().backward()  # BIRTH
    optimizer.step()
