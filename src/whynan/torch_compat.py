"""Every private torch name that whynan uses. No other module may touch one."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

OpOverload = torch._ops.OpOverload


def schema_of(op: Any) -> Any:
    return op._schema
