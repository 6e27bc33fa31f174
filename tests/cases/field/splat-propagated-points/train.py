"""Fit a silhouette with 2D Gaussians."""

import torch
import torch.nn.functional as F
from gaussians import Gaussians

FILL_AT, BINARISE_FROM = 12, 25

torch.manual_seed(0)
axis = torch.linspace(0, 1, 20)
pixels = torch.cartesian_prod(axis, axis)
target = ((pixels - 0.5).norm(dim=1) < 0.3).float()
scene = Gaussians(24)

for step in range(35):
    image = scene.render(pixels)
    loss = F.l1_loss(image, target)
    if step >= BINARISE_FROM:
        logits = scene.fields["opacity"]
        loss = loss + 0.01 * F.binary_cross_entropy_with_logits(logits, logits.sigmoid())
    scene.optimizer.zero_grad()
    loss.backward()
    scene.optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
    if step + 1 == FILL_AT:
        scene.fill_holes(pixels, (target - image).detach(), 6)
