"""The private torch names that the kernel experiments need."""

from __future__ import annotations

from typing import Any

import torch


def call_backend_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run the device's kernel for `op` directly, so that an active dispatch mode sees the operators inside it."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
