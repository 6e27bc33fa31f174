"""Train a healthy model, a turn at a time. Arguments: workload, steps in a turn, and optionally another tool."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from meter import Channel
from nets import WORKLOADS
from torch import Tensor, nn


def attach(tool: str, model: nn.Module) -> Callable[[Tensor], None]:
    """As each tool's documentation says, with its defaults. Returns what is to be called with each step's loss."""
    if tool == "anomaly":
        torch.autograd.set_detect_anomaly(True)
    elif tool == "underflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)
    elif tool == "sherlorch":
        import sherlorch

        tracker = sherlorch.trace().__enter__()

        def check(loss: Tensor) -> None:
            assert not tracker.has_issue(loss)
            tracker.reset()

        return check
    return lambda loss: None


def main(workload: str, steps: str, tool: str = "") -> None:
    channel = Channel()
    torch.manual_seed(0)
    model, next_batch = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    after_step = attach(tool, model)
    while channel.next_turn():
        for _ in range(int(steps)):
            inputs, targets = next_batch()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step(loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
