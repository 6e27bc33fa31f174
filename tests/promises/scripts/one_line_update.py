import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 4) * 10
y = x.sum(1, keepdim=True)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(200):  # noqa: B007
    loss = (net(x) - y).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()  # noqa: E702  # fmt: skip
