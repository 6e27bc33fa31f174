"""A copy of what an optimizer is about to overwrite."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from whynan import torch_compat
from whynan.watcher.structures import rebuild, tensors_in


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def write_quietly(target: Tensor, values: Tensor) -> None:
    """Copy without bumping the version, which a graph that the script still holds would refuse."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        local = torch_compat.local_part(target.data)
        # An expanded tensor repeats its memory, and `copy_` refuses it.
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in local.stride())
        local[once].copy_(torch_compat.local_part(values)[once])


class UpdateSnapshot:
    def __init__(self, optimizer: Any, to_host: bool) -> None:
        self.optimizer = optimizer
        self._state = {key: _copy_containers(value) for key, value in optimizer.state.items()}
        self._settings = [dict(group) for group in optimizer.param_groups]
        tensors = [*parameters_of(optimizer), *tensors_in(list(self._state.values()))]
        self.values = [
            (tensor, torch_compat.local_part(tensor.detach()).to("cpu" if to_host else tensor.device, copy=True))
            for tensor in tensors
            if tensor.layout is torch.strided
        ]

    def restore(self) -> None:
        for tensor, values in self.values:
            write_quietly(tensor, values)
        self.restore_containers()

    def restore_containers(self) -> None:
        """Put back which state and settings the optimizer has, but not the values in its tensors."""
        self.optimizer.state.clear()
        self.optimizer.state.update({key: _copy_containers(value) for key, value in self._state.items()})
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=False):
            group.update(settings)


def _copy_containers(value: Any) -> Any:
    return rebuild(value, lambda leaf: leaf, objects=0)
