"""Score diarisation segments against an enrolled speaker."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

FRAME_RATE = 100


class StatisticsPooling(nn.Module):
    def forward(self, frames):
        return torch.cat([frames.mean(dim=-1), frames.std(dim=-1)], dim=1)


class XVector(nn.Module):
    def __init__(self):
        super().__init__()
        self.tdnn = nn.Sequential(
            nn.Conv1d(13, 24, 5),
            nn.LeakyReLU(),
            nn.Conv1d(24, 24, 3, dilation=2),
            nn.LeakyReLU(),
            nn.Conv1d(24, 24, 3, dilation=3),
            nn.LeakyReLU(),
        )
        self.pool = StatisticsPooling()
        self.embed = nn.Linear(48, 16)

    def forward(self, features):
        return F.normalize(self.embed(self.pool(self.tdnn(features))), dim=1)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = XVector().eval()
    recording = torch.randn(1, 13, 12 * FRAME_RATE)
    enrolled = model(recording[..., : 2 * FRAME_RATE])
    boundaries = [200, 310, 385, 520, 566, 700, 715, 840, 1010, 1200]
    for step, (start, end) in enumerate(itertools.pairwise(boundaries)):
        distance = 1 - F.cosine_similarity(model(recording[..., start:end]), enrolled)
        print(f"step {step} loss {distance.item():.5f}")


main()
