"""A two-stage box regressor. The second stage starts once the first has warmed up."""

import argparse

import torch
from boxes import complete_iou, decode
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Signs(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        rng = torch.Generator().manual_seed(index)
        x, y, w, h = torch.randint(4, 12, (4,), generator=rng).tolist()
        image = 0.1 * torch.randn(1, 24, 24, generator=rng)
        image[:, y : y + h, x : x + w] += 1
        return image, torch.tensor([x + w / 2, y + h / 2, w, h])


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(1, 4, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 32), nn.ReLU()
        )
        self.propose, self.refine = nn.Linear(32, 4), nn.Linear(36, 4)
        nn.init.zeros_(self.refine.weight)
        nn.init.zeros_(self.refine.bias)
        self.register_buffer("anchor", torch.tensor([12.0, 12.0, 8.0, 8.0]))

    def forward(self, images, truth, second_stage):
        features = self.backbone(images)
        first = decode(self.anchor, self.propose(features))
        losses = {"first": (1 - complete_iou(first, truth)).mean()}
        if second_stage:
            proposals = torch.stack([first.detach(), truth], 1)  # the truth is a proposal too
            inputs = torch.cat([features[:, None].expand(-1, 2, -1), proposals / 24], -1)
            refined = decode(proposals, self.refine(inputs))
            losses["second"] = (1 - complete_iou(refined, truth[:, None])).mean()
        return losses


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--warmup", type=int, default=12)
    parser.add_argument("--lr", type=float, default=2e-3)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for step, (images, truth) in enumerate(DataLoader(Signs(), 4, shuffle=True)):
        losses = model(images, truth, second_stage=step >= args.warmup)
        loss = sum(losses.values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
