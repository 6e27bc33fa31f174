"""Numbers that travel from a device to the host while the script goes on."""

from __future__ import annotations

import torch
from torch import Tensor

from whynan.backend.tensors import PendingScalar, is_host


def can_be_read_late(scalar: PendingScalar) -> bool:
    return isinstance(scalar, Tensor) and scalar.is_cuda and not is_host(scalar)


class LateScalars:
    """Like `read_scalars`, in two halves. The first tensor is on a card."""

    def __init__(self, groups: list[list[PendingScalar]]) -> None:
        self._groups = groups
        waiting = [scalar for group in groups for scalar in group if isinstance(scalar, Tensor)]
        dtype = torch.float64 if any(scalar.dtype is torch.float64 for scalar in waiting) else torch.float32
        self.on_device = torch.stack([scalar.to(waiting[0].device, dtype) for scalar in waiting])
        self._on_host = torch.empty(len(waiting), dtype=dtype, device="cpu", pin_memory=True)
        self._on_host.copy_(self.on_device, non_blocking=True)
        self._arrived = torch.cuda.Event()
        self._arrived.record(torch.cuda.current_stream(self.on_device.device))

    def read(self) -> list[list[float]]:
        """If the host is a whole step ahead it waits here, but the card has the next step's work to go on with."""
        if not self._arrived.query():
            self._arrived.synchronize()
        values = iter(self._on_host.tolist())
        return [[next(values) if isinstance(each, Tensor) else each for each in group] for group in self._groups]
