"""This process's place among the ranks. Without a process group it is the only one."""

from __future__ import annotations

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def size() -> int:
    return dist.get_world_size() if is_distributed() else 1
