"""What the watcher knows of each optimizer, and when its update can be trusted without a look."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.structures import tensors_by_path, tensors_in

# With finite gradients and settings in range, their result is finite too.
_WELL_KNOWN = frozenset(
    getattr(torch.optim, name)
    for name in ("SGD", "Adam", "AdamW", "SparseAdam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
)
WIDE_TYPES = (torch.float32, torch.float64, torch.bfloat16)
_NUMBERS = (float, int)
# Under these bounds neither a square nor an update comes near float32's limit.
SAFE_SQUARED_NORM, _SAFE_RATE, _SAFE_EPSILON = 1e30, 1e3, 1e-30
REVIEW_INTERVAL = 256


def is_well_known(optimizer: Any) -> bool:
    """Whether a bad gradient is sure to reach the weights. Other optimizers may clean or skip it themselves."""
    return (
        type(optimizer) in _WELL_KNOWN
        and not torch_compat.has_step_hooks(optimizer)
        and "found_inf" not in optimizer.__dict__
    )


def is_trusted(optimizer: Any) -> bool:
    """Whether calm gradients are sure to give finite weights in a wide dtype."""
    return is_well_known(optimizer) and has_safe_settings(optimizer)


def is_fused(optimizer: Any) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def is_foreign(optimizer: Any) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim")


def is_unusual(optimizer: Any) -> bool:
    """Whether it is not torch's own, or moves the weights several times in one step."""
    return isinstance(optimizer, torch.optim.LBFGS) or is_foreign(optimizer)


def has_safe_settings(optimizer: Any) -> bool:
    for group in optimizer.param_groups:
        for name in ("lr", "weight_decay", "momentum"):
            size = group.get(name)
            if type(size) is Tensor and size.is_cpu and size.numel() == 1:
                size = size.item()
            # Other optimizers give these names to None or to tuples.
            if isinstance(size, _NUMBERS) and not abs(size) < _SAFE_RATE:
                return False
        epsilon = group.get("eps")
        # Centred RMSprop takes the root of a difference, which rounding can make negative.
        if (isinstance(epsilon, _NUMBERS) and not epsilon >= _SAFE_EPSILON) or group.get("centered"):
            return False
    return True


def learning_rate(optimizer: Any, parameter: Tensor | None = None) -> float | None:
    """Of the group that holds `parameter`, or else of the first."""
    groups = optimizer.param_groups
    if parameter is not None:
        groups = [group for group in groups if any(member is parameter for member in group["params"])]
    return rate_of(groups[0]) if groups else None


def rate_of(group: dict[str, Any]) -> float | None:
    rate = group.get("lr")
    is_readable = isinstance(rate, _NUMBERS) or (isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1)
    return float(rate) if is_readable else None  # type: ignore[arg-type]


def non_finite_rate(optimizer: Any) -> float | None:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return next((rate for rate in rates if isinstance(rate, float) and not math.isfinite(rate)), None)


def gradients_of(optimizer: Any) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for p in group["params"] if (grad := p.grad) is not None]


def state_tensors(optimizer: Any, parameter: Tensor) -> list[tuple[str, Tensor]]:
    state = optimizer.state.get(parameter) or {}
    return [
        (path, value) for path, value in tensors_by_path(state, objects=0) if value.is_floating_point() and value.dim()
    ]


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_new_parameters(optimizer: Any) -> bool:
    """Whether its next step allocates state."""
    is_stateful = bool(optimizer.state) or "eps" in optimizer.defaults
    return is_stateful and any(p.grad is not None and p not in optimizer.state for p in parameters_of(optimizer))


def updated_tensors(optimizer: Any) -> list[Tensor]:
    """Whatever its step may write to: the weights and the state, taken apart where they are quantized."""
    tensors = [*parameters_of(optimizer), *tensors_in(list(optimizer.state.values()))]
    return [
        part
        for tensor in tensors
        if tensor.layout is torch.strided
        for part in (torch_compat.plain_parts(tensor) if torch_compat.has_own_dispatch(type(tensor)) else [tensor])
    ]
