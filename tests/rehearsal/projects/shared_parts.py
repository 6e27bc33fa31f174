"""The data and the loss of each project. Item 45 has no weight, so its batch of one divides 0 by 0."""

import torch


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "weight": torch.tensor(float(index != 45))}


def loss_of(layer, x, weight):
    error = (layer(x).squeeze(1) - x.sum(1)) ** 2
    return (error * weight).sum() / weight.sum()
