"""Train a reward model on ranked pairs."""

import torch
import torch.nn.functional as F
from optim import NormalizedSGD
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def ranked_pairs(count, width):
    first, second, taste = torch.randn(count, width), torch.randn(count, width), torch.randn(width)
    first_wins = ((first - second) @ taste > 0)[:, None]
    return TensorDataset(torch.where(first_wins, first, second), torch.where(first_wins, second, first))


def main():
    torch.manual_seed(0)
    loader = DataLoader(ranked_pairs(320, 10), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
    optimizer = NormalizedSGD(model.parameters(), lr=0.03)
    for step, (better, worse) in enumerate(loader):
        loss = F.relu(0.3 - (model(better) - model(worse))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
