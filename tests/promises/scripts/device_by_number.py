"""A mask that is drawn with `device=0`, outside any module, hides a whole row."""

import torch

torch.manual_seed(0)
weight = torch.ones(4, device=0, requires_grad=True)
optimizer = torch.optim.Adam([weight])
for _step in range(300):
    keep = torch.rand(8, 4, device=0) < 0.7
    loss = ((weight * keep).sum(1) / keep.sum(1)).mean()  # BIRTH
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
