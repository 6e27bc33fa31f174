"""A batch of 272 MiB is rebound by `x = x.to(device)`; its sample 2 makes 0 / 0 at step 1."""

import torch
from torch import nn


def batch(_):
    x = torch.ones(68, 1 << 20)
    x[2] *= step != 1
    return x


torch.manual_seed(0)
model = nn.Linear(16, 1).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):  # noqa: B007
    x = next(iter(torch.utils.data.DataLoader([0], collate_fn=batch)))
    x = x.to("cuda")
    features = x[:, :16]
    loss = model(features / features.sum(1, keepdim=True)).square().mean()  # BIRTH
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
