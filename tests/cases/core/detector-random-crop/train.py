"""Single-object localiser trained on random crops."""

import random

import torch
from boxes import DetectionLoss
from torch import nn
from torch.utils.data import DataLoader, Dataset

SIZE, CROP = 32, 24


class Shapes(Dataset):
    def __init__(self, count):
        self.items = []
        for _ in range(count):
            w, h = random.randint(7, 12), random.randint(7, 12)
            x, y = random.randint(1, SIZE - w - 1), random.randint(1, SIZE - h - 1)
            label = random.randrange(3)
            image = torch.rand(3, SIZE, SIZE) * 0.2
            image[label, y : y + h, x : x + w] += 0.8
            self.items.append((image, torch.tensor([x, y, x + w, y + h], dtype=torch.float32), label))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        image, box, label = self.items[index]
        left, top = random.randint(0, SIZE - CROP), random.randint(0, SIZE - CROP)
        image = image[:, top : top + CROP, left : left + CROP]
        box = (box - torch.tensor([left, top, left, top])).clamp(0, CROP)
        return image, box, label


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()
        )
        self.cls = nn.Linear(16 * 36, 3)
        self.reg = nn.Linear(16 * 36, 4)

    def forward(self, images):
        features = self.backbone(images)
        return self.cls(features), self.reg(features)


def main():
    random.seed(3)
    torch.manual_seed(3)
    loader = DataLoader(Shapes(96), batch_size=8, shuffle=True)
    model = Detector()
    criterion = DetectionLoss(anchor=(12.0, 12.0, 9.0, 9.0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    step = 0
    for _ in range(4):
        for images, boxes, labels in loader:
            loss = criterion(*model(images), boxes, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")
            step += 1


if __name__ == "__main__":
    main()
