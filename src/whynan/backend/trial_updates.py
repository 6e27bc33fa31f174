"""Make an update of one of torch's own optimizers on copies, a few parameters at a time, to see what it would write."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from whynan.backend import optimizers, torch_compat
from whynan.backend.structures import rebuild

_PIECE_BYTES = 32 << 20


def is_possible(optimizer: Any) -> bool:
    """Whether each parameter's update depends on that parameter alone, and nothing else takes part in it."""
    return not (optimizers.is_unusual(optimizer) or torch_compat.has_step_hooks(optimizer))


def results(optimizer: Any, loss_scale: Tensor | None) -> Iterator[list[tuple[Tensor, str | None, Tensor]]]:
    """A few parameters at a time: each with its new value, and then with each key of its state and that value."""
    for group in optimizer.param_groups:
        piece, size = [], 0
        stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in stepped:
            piece.append(parameter)
            size += parameter.numel() * parameter.element_size()
            if size >= _PIECE_BYTES or parameter is stepped[-1]:
                yield _updated(optimizer, group, piece, loss_scale)
                piece, size = [], 0


def _updated(
    optimizer: Any, group: dict[str, Any], parameters: list[Tensor], loss_scale: Tensor | None
) -> list[tuple[Tensor, str | None, Tensor]]:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict))
    copies = [parameter.detach().clone() for parameter in parameters]
    twin.param_groups = [group | {"params": copies}]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for parameter, copy in zip(parameters, copies, strict=True):
            assert parameter.grad is not None
            copy.grad = parameter.grad.clone() if loss_scale is None else parameter.grad / loss_scale.to(copy.device)
            if parameter in optimizer.state:
                twin.state[copy] = rebuild(optimizer.state[parameter], _cloned, objects=0)
        # Past torch's wrappers, which would call the hooks.
        inspect.unwrap(type(optimizer).step)(twin)
    found: list[tuple[Tensor, str | None, Tensor]] = []
    for parameter, copy in zip(parameters, copies, strict=True):
        found.append((parameter, None, copy))
        found += [(parameter, key, tensor) for key, tensor in optimizers.state_tensors(twin, copy)]
    return found


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
