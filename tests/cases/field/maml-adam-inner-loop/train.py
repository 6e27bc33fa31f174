"""Meta-learn sine regression with an adaptive inner loop."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
outer = torch.optim.Adam(net.parameters(), lr=3e-3)
FIRST_ORDER_STEPS = 6


def task_loss(weights, x, y):
    return F.mse_loss(functional_call(net, weights, (x,)), y)


def adapt(weights, x, y, second_order, steps=2, lr=0.01, beta=0.99):
    second = {name: torch.zeros_like(w) for name, w in weights.items()}
    for t in range(1, steps + 1):
        grads = grad(task_loss)(weights, x, y)
        updated = {}
        for name, w in weights.items():
            g = grads[name] if second_order else grads[name].detach()
            second[name] = beta * second[name] + (1 - beta) * g * g
            spread = (second[name] / (1 - beta**t)).sqrt() + 1e-8
            updated[name] = w - lr * g / spread
        weights = updated
    return weights


def sample_tasks(count, shots):
    x = torch.rand(count, 2 * shots, 1) * 4 - 2
    y = (0.5 + torch.rand(count, 1, 1)) * torch.sin(x + 3 * torch.rand(count, 1, 1))
    return x[:, :shots], y[:, :shots], x[:, shots:], y[:, shots:]


for step in range(16):
    weights = dict(net.named_parameters())

    def episode(xs, ys, xq, yq):
        return task_loss(adapt(weights, xs, ys, step >= FIRST_ORDER_STEPS), xq, yq)  # noqa: B023

    loss = vmap(episode)(*sample_tasks(4, 5)).mean()
    outer.zero_grad()
    loss.backward()
    outer.step()
    print(f"step {step} loss {loss.item():.4f}")
