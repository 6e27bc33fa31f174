"""Patch-based tissue segmentation of skull-stripped slices."""

import torch
import torch.nn.functional as F
from data import SlicePatches
from torch import nn
from torch.utils.data import DataLoader


def main():
    torch.manual_seed(1)
    loader = DataLoader(SlicePatches(80), batch_size=4, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(), nn.Conv2d(8, 1, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.95, nesterov=True)
    step = 0
    for _ in range(2):
        for patches, masks in loader:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(model(patches), masks)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 12)
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")
            step += 1


if __name__ == "__main__":
    main()
