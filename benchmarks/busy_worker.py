"""Train a large transformer on the card, a turn at a time. Arguments: mode, size, steps in a turn, another tool."""

from __future__ import annotations

import sys

import torch
from meter import Channel
from nets import Tagger
from overhead_worker import attach, device_peak_mib, time_when_device_is_done
from torch import nn

WORDS = 8192
# With a width of 2,048 a process takes about 13 GiB, and five of them share the card.
_LARGE_CARD_BYTES = 75 * 10**9


def main(mode: str, size: str, steps: str, tool: str = "") -> None:
    channel = Channel(time_when_device_is_done, device_peak_mib)
    if size == "tiny":
        width, depth, shape = 16, 1, (2, 8)
    elif torch.cuda.mem_get_info()[1] >= _LARGE_CARD_BYTES:
        width, depth, shape = 2048, 5, (8, 1024)
    else:
        width, depth, shape = 1024, 3, (4, 512)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Tagger(WORDS, width, depth, heads=max(1, width // 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    # The stand-in for CUDA has no Triton, and its attention has other strides than the compiler expects.
    backend = "eager" if "standin" in sys.modules else "inductor"
    forward = torch.compile(model, backend=backend) if mode == "compiled" else model
    after_step = attach(tool, model)
    while channel.next_turn():
        for _ in range(int(steps)):
            tokens = torch.randint(WORDS, shape, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(forward(tokens), tokens.roll(1, 1).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step(loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
