"""The private torch names that the portable tape needs."""

from __future__ import annotations

import torch

from whynan.torch_compat import OpOverload


def is_dispatcher_op(op: OpOverload) -> bool:
    """False for the built-ins of TorchScript, such as `aten.save` and `aten.manual_seed`, which share the namespace."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)
