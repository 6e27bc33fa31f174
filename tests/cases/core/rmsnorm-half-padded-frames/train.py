"""Keyword spotting on filterbank frames, in half precision."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

BANDS, WIDTH, FRAMES, CLASSES = 16, 32, 12, 5


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(power + self.eps))


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(BANDS, WIDTH, bias=False)
        self.norm = RMSNorm(WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, frames, valid):
        h = F.silu(self.mix(self.norm(self.project(frames))))
        scores = self.score(h).squeeze(-1).masked_fill(~valid, float("-inf"))
        pooled = (scores.softmax(-1).unsqueeze(-1) * h).sum(1)
        return self.head(pooled)


def make_clips(count):
    templates = torch.randn(CLASSES, BANDS)
    labels = torch.randint(CLASSES, (count,)).tolist()
    lengths = (torch.randn(count) * 5 + 22).long().clamp(min=4).tolist()
    return [(templates[y] + torch.randn(n, BANDS), y) for y, n in zip(labels, lengths, strict=False)]


def collate(clips):
    cropped = [frames[:FRAMES] for frames, _ in clips]
    valid = torch.arange(FRAMES) < torch.tensor([len(c) for c in cropped])[:, None]
    return nn.utils.rnn.pad_sequence(cropped, batch_first=True), valid, torch.tensor([y for _, y in clips])


def main():
    torch.manual_seed(0)
    loader = DataLoader(make_clips(128), batch_size=8, collate_fn=collate)
    model = Spotter().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step, (frames, valid, labels) in enumerate(loader):
        loss = F.cross_entropy(model(frames.half(), valid).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
