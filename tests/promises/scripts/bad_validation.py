"""Training is healthy, and validation is not. The argument says how: inf-output or nan-loss."""

import sys

import torch

torch.manual_seed(0)
way = sys.argv[1]


class Rate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.linear(x).abs().exp()  # BIRTH


model = Rate()
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for _step in range(5):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).pow(2).mean().backward()
    optimizer.step()
x = torch.randn(8, 4)
x[3] = 1e4
with torch.no_grad():
    rate = model.eval()(x)
    loss = (rate - 1).pow(2).mean() if way == "inf-output" else (rate - 2 * rate.log()).mean()
print("RESULT", loss.item())
