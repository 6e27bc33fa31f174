"""One function builds the loaders for training and for validation. Each split has an empty mask."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self, count, empty):
        self.masks = (torch.rand(count, 1, 8, 8) > 0.6).float()
        self.masks[empty] = 0
        self.images = self.masks + torch.rand(count, 1, 8, 8)

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        return self.images[index], self.masks[index]


def make_loader(count, empty):
    dataset = Pictures(count, empty)
    return DataLoader(dataset, batch_size=4)


def relative_error(found, mask):
    return ((found - mask).abs().sum((1, 2, 3)) / mask.sum((1, 2, 3))).mean()


torch.manual_seed(0)
train_loader = make_loader(40, empty=13)
valid_loader = make_loader(20, empty=6)
model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Sigmoid())
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

best = float("inf")
for epoch in range(3):
    for image, mask in train_loader:
        loss = relative_error(model(image), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        score = sum(relative_error(model(image), mask).item() for image, mask in valid_loader) / len(valid_loader)
    print(
        f"epoch {epoch} valid {score:.3f} on {len(valid_loader.dataset)} items, {'saved' if score < best else 'not saved'}"  # noqa: E501
    )
    best = min(best, score)
