"""The switches by which torch chooses a vendor's kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def turned_off(backend: Any) -> Iterator[None]:
    """For a module of `torch.backends`. Its own `flags(...)` would reset every flag that it is not given."""
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


@contextlib.contextmanager
def attention_without(kernel: str) -> Iterator[None]:
    """`kernel` is "flash", "mem_efficient" or "cudnn". The flags are under `cuda`, and hold for a CPU too."""
    was_allowed = getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")()
    allow = getattr(torch.backends.cuda, f"enable_{kernel}_sdp")
    allow(False)
    try:
        yield
    finally:
        allow(was_allowed)
