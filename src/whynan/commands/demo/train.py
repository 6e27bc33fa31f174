"""Segment cells in small microscope tiles with a U-Net."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

SIZE = 16


class Tiles(Dataset[tuple[Tensor, Tensor]]):
    """Each tile shows one bright cell, somewhere on the slide around it."""

    def __len__(self) -> int:
        return 160

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(index)
        centre = SIZE / 2 + 4.2 * torch.randn(2, 1, 1, generator=generator)
        grid = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
        mask = ((grid - centre).norm(dim=0) < 3).float()[None]
        return mask + 0.25 * torch.randn(1, SIZE, SIZE, generator=generator), mask


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """One level down and one up, with a skip connection."""

    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle, self.merge = block(1, 8), block(8, 16), block(16, 8)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.down(image)
        deep = self.up(self.middle(nn.functional.max_pool2d(skip, 2)))
        logits: Tensor = self.head(self.merge(torch.cat([skip, deep], 1)))
        return logits


def missed_share(logits: Tensor, mask: Tensor) -> Tensor:
    found = (logits.sigmoid() * mask).sum((1, 2, 3))
    area = mask.sum((1, 2, 3))
    return (1 - found / area).mean()


def main() -> None:
    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step, (image, mask) in enumerate(DataLoader(Tiles(), batch_size=4)):
        logits = model(image)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, mask) + missed_share(logits, mask)
        print(f"step {step} loss {loss.item():.4f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
