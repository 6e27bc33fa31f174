"""The ambient state that a call ran under: grad mode, autocast and the random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from whynan.backend import torch_compat
from whynan.support.sites import Site

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
# In the order of `allowed_attention_kernels`.
_ALLOW_ATTENTION = [
    getattr(torch.backends.cuda, f"enable_{name}_sdp") for name in ("flash", "mem_efficient", "math", "cudnn")
]


class Context(NamedTuple):
    """The grad mode and the autocast settings under which a call ran."""

    grad: bool
    inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    autocast_site: Site | None = None
    # Which kernels `sdpa_kernel` allowed, if not all; and whether what backward needs was kept off the device.
    attention: tuple[bool, ...] = ()
    offloads: bool = False


WITH_GRAD = Context(grad=True)
NO_GRAD = Context(grad=False)


def current_context(autocast_site: Site | None) -> Context:
    autocast = active_autocast() if torch_compat.any_autocast_enabled() else ()
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    if autocast or inference:
        return Context(grad, inference, autocast, autocast_site if autocast else None)
    return WITH_GRAD if grad else NO_GRAD


def with_choices(context: Context) -> Context:
    """For a call that may run many operators. These cost too much to ask for at every small one."""
    attention, offloads = torch_compat.allowed_attention_kernels(), torch_compat.is_offloading_saved_tensors()
    return context if all(attention) and not offloads else context._replace(attention=attention, offloads=offloads)


@contextlib.contextmanager
def choices_as_in(context: Context) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        allowed = torch_compat.allowed_attention_kernels()
        for allow, before, wanted in zip(_ALLOW_ATTENTION, allowed, context.attention, strict=False):
            undo.callback(allow, before)
            allow(wanted)
        if context.offloads:
            undo.enter_context(torch.autograd.graph.save_on_cpu())
        yield


def active_autocast() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind))


@contextlib.contextmanager
def autocast_as(wanted: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    """Set autocast for every device type, whatever it is now. The cache of cast weights is left alone."""
    before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICE_TYPES]
    dtypes = dict(wanted)
    try:
        for kind, _, dtype in before:
            torch.set_autocast_enabled(kind, kind in dtypes)
            torch.set_autocast_dtype(kind, dtypes.get(kind, dtype))
        yield
    finally:
        for kind, enabled, dtype in before:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
