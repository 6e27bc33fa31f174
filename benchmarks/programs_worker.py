"""Run a whole program, a turn at a time. Arguments: its name, the seconds of warm-up, another tool if any."""

from __future__ import annotations

import sys
import time

import torch
from loops import PROGRAMS
from meter import Channel
from overhead_worker import attach

_ROUNDS_IN_A_TURN = 4


def main(name: str, warm_up: str, tool: str = "") -> None:
    channel = Channel()
    torch.manual_seed(0)
    model, turn = PROGRAMS[name]()
    look = attach(tool, model)
    warm_at = None
    while channel.next_turn():
        warm_at = warm_at or time.monotonic() + float(warm_up)
        while time.monotonic() < warm_at:
            turn(look)
        for _ in range(_ROUNDS_IN_A_TURN):
            turn(look)


if __name__ == "__main__":
    main(*sys.argv[1:])
