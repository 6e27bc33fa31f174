"""Salient object detection with an auxiliary edge head."""

import torch
import torch.nn.functional as F
from losses import boundary_weighted_loss
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Portraits(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        rng = torch.Generator().manual_seed(index)
        top, left = torch.randint(2, 10, (2,), generator=rng).tolist()
        mask = torch.zeros(1, 24, 24)
        mask[:, top : top + 10, left : left + 10] = 1
        if index == 17:
            mask[:] = 1
        edge = F.max_pool2d(mask, 3, 1, 1) + F.max_pool2d(-mask, 3, 1, 1)
        return mask + 0.3 * torch.randn(3, 24, 24, generator=rng), mask, edge


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.1))
        self.region = nn.Conv2d(8, 1, 3, padding=1)
        self.edge = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, x):
        features = self.body(x)
        return [
            F.interpolate(head(features), x.shape[2:], mode="bilinear").sigmoid() for head in (self.region, self.edge)
        ]


def main():
    torch.manual_seed(3)
    model = nn.DataParallel(Net())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step, (images, masks, edges) in enumerate(DataLoader(Portraits(), batch_size=8, shuffle=True)):
        optimizer.zero_grad()
        region, edge = model(images)
        loss = boundary_weighted_loss(region, masks) + boundary_weighted_loss(edge, edges)
        print(f"step {step} loss {loss.item():.4f}")
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()


if __name__ == "__main__":
    main()
