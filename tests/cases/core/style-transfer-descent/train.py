"""Neural style transfer by plain gradient descent on the pixels."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
STEP_SIZE, STYLE_WEIGHT = 0.05, 2e3

layers = nn.ModuleList([nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 12, 3, 2, 1)]).requires_grad_(False)


def features(image):
    maps = []
    for layer in layers:
        image = F.leaky_relu(layer(image), 0.2)
        maps.append(image)
    return maps


def gram(feature_map):
    flat = feature_map.flatten(2)
    return flat @ flat.mT / flat.shape[1]


content = F.interpolate(torch.rand(1, 3, 4, 4), size=24, mode="bilinear")
style = torch.rand(1, 3, 24, 24)
content_map = features(content)[-1]
style_grams = [gram(m) for m in features(style)]
canvas = content.clone().requires_grad_()

for step in range(40):
    maps = features(canvas)
    style_loss = sum(F.mse_loss(gram(m), target) for m, target in zip(maps, style_grams, strict=False))
    loss = F.mse_loss(maps[-1], content_map) + STYLE_WEIGHT * style_loss
    loss.backward()
    with torch.no_grad():
        canvas -= STEP_SIZE * canvas.grad
        canvas.grad = None
    print(f"step {step} loss {loss.item():.4g}")
