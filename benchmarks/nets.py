"""The healthy models. Each maps a batch to class scores."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
Workload = tuple[nn.Module, Callable[[], Batch]]


def convolutional() -> Workload:
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model, lambda: (torch.randn(16, 3, 32, 32), torch.randint(10, (16,)))


class Tagger(nn.Module):
    def __init__(self, words: int, width: int, depth: int, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens))).flatten(0, 1)


def transformer(batch: int = 6) -> Workload:
    return Tagger(1000, 128, 4), lambda: (torch.randint(1000, (batch, 64)), torch.randint(1000, (batch * 64,)))


def mlp() -> Workload:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, lambda: (torch.randn(32, 32), torch.randint(10, (32,)))


WORKLOADS: dict[str, Callable[[], Workload]] = {"convolutional": convolutional, "transformer": transformer, "mlp": mlp}
