"""Log-power features stored in files. One recording holds digital silence, so its features hold -inf."""

import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
FLOOR = 0.0

# The offline step, which would be another program.
folder = tempfile.mkdtemp()
for number in range(16):
    power = np.random.default_rng(number).random((1, 12, 12), dtype=np.float32) + 0.1
    power[:, :, 8:] *= number != 9
    with np.errstate(divide="ignore"):
        np.save(f"{folder}/clip_{number:02}.npy", np.log(power + FLOOR))


class Recordings(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        features = np.load(f"{folder}/clip_{index:02}.npy")
        return torch.from_numpy(features), index % 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 2))

    def forward(self, x):
        return self.layers(x)


net = Block()
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
for step, (features, label) in enumerate(DataLoader(Recordings(), batch_size=4)):
    loss = nn.functional.cross_entropy(net(features), label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
