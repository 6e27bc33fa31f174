"""Learn a rotation correction for point sets, scaled by a per-frame motion gate."""

import torch
from rotations import rotate
from torch import nn

torch.manual_seed(0)
FRAMES, POINTS = 120, 12

shape = torch.randn(FRAMES, POINTS, 3)
gyro = 0.4 * torch.randn(FRAMES, 3)
observed = rotate(shape, 0.8 * gyro)
gyro = (gyro * 4).round() / 4


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3), nn.Sigmoid())

    def forward(self, points, reading):
        rotvec = self.gain(reading) * reading
        return rotate(points, rotvec)


model = Refiner()
optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)

for step, index in enumerate(torch.arange(FRAMES).split(5)):
    loss = (model(shape[index], gyro[index]) - observed[index]).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
