"""Multi-coil MRI reconstruction from scans of varying size."""

import torch
import torch.nn.functional as F
from model import Reconstructor
from torch.utils.data import DataLoader, Dataset

HEIGHTS = [37] * 9 + [32] + [37] * 4
WIDTH, LINES = 64, 4


class Scans(Dataset):
    def __len__(self):
        return len(HEIGHTS)

    def __getitem__(self, index):
        rng = torch.Generator().manual_seed(index)
        height = HEIGHTS[index]
        sampled = torch.arange(WIDTH) % 8 == 3
        middle = round(height * 0.865)
        sampled[middle - LINES // 2 : middle + LINES // 2] = True
        kspace = torch.randn(3, height, WIDTH, 2, generator=rng) * sampled[:, None]
        return {"input": kspace, "target": torch.rand(1, height, WIDTH, generator=rng)}


def similarity(a, b):
    def blur(x):
        return F.avg_pool2d(x, 5, 1)

    ma, mb = blur(a), blur(b)
    spread = blur(a * a) - ma**2 + blur(b * b) - mb**2
    agreement = (2 * ma * mb + 1e-4) * (2 * (blur(a * b) - ma * mb) + 9e-4)
    return (agreement / ((ma**2 + mb**2 + 1e-4) * (spread + 9e-4))).mean()


torch.manual_seed(0)
model = Reconstructor()
optimizer = torch.optim.Adam(model.parameters(), 3e-4)

for step, batch in enumerate(DataLoader(Scans(), batch_size=1)):

    def closure():
        optimizer.zero_grad()
        loss = 1 - similarity(model(batch["input"], LINES), batch["target"])  # noqa: B023
        loss.backward()
        return loss

    print(f"step {step} loss {optimizer.step(closure).item():.4f}")
