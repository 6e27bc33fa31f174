"""Read the stand-in's counters over the routine steps of several loops. The argument `trainer` adds Transformers'."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from meter import Channel
from torch import Tensor, nn

WARM_UP, STEPS = 10, 20
Counts = list[tuple[int, int]]


class OwnOptimizer(torch.optim.AdamW):
    """whynan trusts torch's own classes only."""


class Net(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.layers(x).square().mean()}


def counters() -> tuple[int, int]:
    state = sys.modules["standin"].state
    return state.syncs, state.launches


def plain_loop(make: Callable[..., Any], has_scaler: bool = False, layers: int = 3) -> Counts:
    model, x, counts = Net(layers).cuda(), torch.rand(4, 8, device="cuda"), []
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cuda", init_scale=8, enabled=has_scaler)
    for _ in range(WARM_UP + STEPS + 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=has_scaler):
            loss = model(x)["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        counts.append(counters())
    return counts


def trainer_loop() -> Counts:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    counts: Counts = []

    class Counter(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            counts.append(counters())

    arguments = TrainingArguments("out", num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True)
    rows = [{"x": x} for x in torch.rand(arguments.train_batch_size * (WARM_UP + STEPS + 1), 8)]
    Trainer(Net(3), arguments, train_dataset=rows, callbacks=[Counter()]).train()
    return counts


def main(extra: str = "") -> None:
    channel, fused = Channel(), partial(torch.optim.AdamW, fused=True)
    loops: dict[str, Callable[[], Counts]] = {
        "fused AdamW": partial(plain_loop, fused),
        "fused AdamW, 292 tensors": partial(plain_loop, fused, layers=146),
        "fused AdamW, GradScaler": partial(plain_loop, fused, has_scaler=True),
        "AdamW": partial(plain_loop, torch.optim.AdamW),
        "AdamW, GradScaler": partial(plain_loop, torch.optim.AdamW, has_scaler=True),
        "another class of optimizer": partial(plain_loop, OwnOptimizer),
    }
    if extra == "trainer":
        loops["Transformers' Trainer"] = trainer_loop
    readings = {}
    for name, loop in loops.items():
        counts = loop()
        (waits, launches), (last_waits, last_launches) = counts[WARM_UP], counts[-1]
        readings[name] = {"waits": (last_waits - waits) / STEPS, "launches": (last_launches - launches) / STEPS}
        gc.collect()  # An optimizer that is still alive would count as a second one.
    channel.send(**readings)


if __name__ == "__main__":
    main(*sys.argv[1:])
