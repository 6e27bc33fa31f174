import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=1e-9)
x, y = 900 * torch.randn(6, 3), torch.arange(6) % 3


def loss_of(logits):
    probs = logits.softmax(1)
    loss = nn.functional.nll_loss(probs.log(), y)
    del probs
    return loss


for _step in range(3):
    loss = loss_of(net(x))
    opt.zero_grad()
    loss.backward()
    opt.step()
