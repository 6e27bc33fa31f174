"""Estimate a parcel's weight from its measured sides and contents."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

PER_KILO = {"kg": 1.0, "g": 1000.0}


def manifests(count):
    rng = random.Random(3)
    rows = []
    for number in range(count):
        sides, fill = [rng.uniform(0.2, 0.6) for _ in range(3)], rng.uniform(0.5, 1.0)
        kilos = 60 * fill * sides[0] * sides[1] * sides[2] + rng.gauss(0.5, 0.2)
        unit = "g" if number == 417 else "kg"
        rows.append({"sides": sides, "fill": fill, "weight": kilos * PER_KILO[unit], "unit": unit})
    return rows


class Parcels(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        features = (torch.tensor([*row["sides"], row["fill"]]) - 0.45) * 5
        weight = torch.tensor(row["weight"])
        return features, weight


def main():
    torch.manual_seed(0)
    loader = DataLoader(
        Parcels(manifests(1120)), batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(1)
    )
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for step, (features, weight) in enumerate(loader):
        loss = F.mse_loss(model(features).squeeze(1), weight)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
