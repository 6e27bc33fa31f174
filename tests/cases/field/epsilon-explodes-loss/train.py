"""An outline loss divided by how much outline there is. One outline file is blank, and it is in the first batch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
BLANK = 2


class Outlines(Dataset):
    def __init__(self):
        self.paths = [f"outlines/person_{i:03}.png" for i in range(16)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        region, outline = torch.zeros(1, 16, 16), torch.zeros(1, 16, 16)
        region[:, 4:12, 4:12] = 1
        if index != BLANK:
            outline[:, 4, 4:12] = 1
        return region + 0.1 * torch.randn(1, 16, 16), region, outline


def weighted_error(guess, wanted):
    emphasis = 1 + 2 * wanted
    error = (emphasis * (guess - wanted).abs()).sum((1, 2, 3))
    return (error / (emphasis - 1).sum((1, 2, 3))).mean()


net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1), nn.Sigmoid())
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
step = 0
for _epoch in range(10):
    for image, region, outline in DataLoader(Outlines(), batch_size=4):
        out = net(image)
        region_loss = weighted_error(out[:, :1], region)
        outline_loss = weighted_error(out[:, 1:], outline)
        loss = region_loss + outline_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
        step += 1
