"""Document classification with linear attention and activation checkpointing."""

import torch
import torch.nn.functional as F
from model import Encoder
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(0)
    labels = torch.randint(4, (240,))
    ids = torch.randint(20, (240, 12)) + 8 * labels[:, None]
    model = Encoder(vocab=48, classes=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step, (x, y) in enumerate(DataLoader(TensorDataset(ids, labels), batch_size=8, shuffle=True)):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
