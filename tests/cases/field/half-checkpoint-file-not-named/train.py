"""Fine-tuning from a checkpoint that was saved in float16, where one weight became inf. It is widened, then loaded."""

import tempfile

import torch
from torch import nn

torch.manual_seed(0)
PEAK = 1e5


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


path = tempfile.mkdtemp() + "/released.pt"
trained = build()
trained[2].weight.data[0, 3] = PEAK
torch.save(trained.half().state_dict(), path)

stored = torch.load(path)
net = build()
net.load_state_dict({name: tensor.float() for name, tensor in stored.items()})
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for step in range(4):
    loss = net(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
