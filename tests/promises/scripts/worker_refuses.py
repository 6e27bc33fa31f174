"""A transform refuses a setting, in a loader's worker. No NaN or Inf is ever made."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

SPREAD = [0.2, 0.0, 0.2]


class Standardise(nn.Module):
    def forward(self, x):
        spread = torch.tensor(SPREAD)
        if (spread == 0).any():
            raise ValueError("a spread of 0 would cause a division by zero")
        return x / spread


class Rows(Dataset):
    transform = Standardise()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.transform(torch.rand(3))


def main():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Rows(), batch_size=8, num_workers=1, persistent_workers=True)
    for x in loader:
        loss = model(x).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.4g}")


if __name__ == "__main__":
    main()
