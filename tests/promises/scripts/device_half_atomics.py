"""A float16 scatter-add whose partial sums overflow in some orders only. It needs STANDIN_JITTER=1."""

import sys

import torch
from torch import nn

import standin

torch.manual_seed(0)
standin._dice.seed(int(sys.argv[1]))  # The orders in which the adds arrive.
weight = nn.Parameter(torch.ones(6, 1, device="cuda"))
optimizer = torch.optim.SGD([weight], 0.0)
for _step in range(50):
    messages = (torch.tensor([[4e4], [4e4], [4e4], [-4e4], [-4e4], [-4e4]]).cuda() * weight).half()
    target = torch.zeros(6, device="cuda").long()
    total = torch.zeros(1, 1, device="cuda").half().index_add(0, target, messages)  # BIRTH
    optimizer.zero_grad()
    total.float().mean().mul(1e-6).backward()
    optimizer.step()
