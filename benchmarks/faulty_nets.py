"""Models with a fault planted in their middle block: a masked mean, which is 0 / 0 for a sample with an empty mask."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

BATCH = 4


class Centre(nn.Module):
    mask: Tensor

    def forward(self, hidden: Tensor) -> Tensor:
        total = (hidden * self.mask).sum(1, keepdim=True)
        return hidden - total / self.mask.sum(1, keepdim=True)


def planted_line() -> int:
    lines, first = inspect.getsourcelines(Centre.forward)
    return first + len(lines) - 1


@dataclass(frozen=True)
class Planted:
    model: nn.Module
    centre: Centre
    loss_of_a_batch: Callable[[], Tensor]


def gpt2(depth: int, length: int) -> Planted:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, centre = GPT2LMHeadModel(GPT2Config(n_layer=depth, use_cache=False)).train(), Centre()
    middle = model.transformer.h[depth // 2]
    middle.mlp = nn.Sequential(middle.mlp, centre)

    def loss_of_a_batch() -> Tensor:
        tokens = torch.randint(model.config.vocab_size, (BATCH, length))
        return model(tokens, labels=tokens).loss

    return Planted(model, centre, loss_of_a_batch)


class Residual(nn.Sequential):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + 0.1 * super().forward(hidden)


def stack(depth: int, length: int) -> Planted:
    width, centre = 128, Centre()
    blocks = [Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    blocks[depth // 2].append(centre)
    model = nn.Sequential(*blocks)
    return Planted(model, centre, lambda: model(torch.randn(BATCH, length, width)).square().mean())


MODELS = {"gpt2": gpt2, "stack": stack}
