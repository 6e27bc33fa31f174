"""Fit a count model of citations on top of frozen abstract features."""

import torch
from torch import nn


class CountHead(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(width, 8)
        self.out = nn.Linear(8, 1)

    def forward(self, features):
        return self.out(torch.tanh(self.hidden(features))).squeeze(-1)


def poisson_loss(log_rate, counts):
    rate = log_rate.exp()
    return (rate - counts * log_rate).mean()


def main():
    torch.manual_seed(41)
    features = torch.randn(64, 6)
    counts = torch.poisson((2.0 + features[:, 0] + 0.7 * features[:, 1] * features[:, 2]).exp())
    model = CountHead(6)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=1.0, max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = poisson_loss(model(features), counts)
        loss.backward()
        return loss

    for step in range(15):
        loss = optimizer.step(closure)
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
