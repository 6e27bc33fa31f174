"""Churn prediction from customer and order tables."""

import logging
import sys

import numpy as np
import torch
from tables import build_features, read_tables
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
log = logging.getLogger("churn")


def main():
    torch.manual_seed(0)
    features, labels = build_features(*read_tables(np.random.default_rng(4)))
    dataset = TensorDataset(torch.tensor(features), torch.tensor(labels))
    loader = DataLoader(dataset, batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    criterion = nn.BCEWithLogitsLoss()
    step = 0
    for _ in range(2):
        for x, y in loader:
            loss = criterion(model(x).squeeze(1), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.info("step %d loss %.4f", step, loss.item())
            step += 1


if __name__ == "__main__":
    main()
