"""Run an operator again for the verdict: on copies, in another precision, or through a plain form."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.op_call import OpCall
from whynan.backend.random_state import KeptRandomness
from whynan.backend.tensors import dense, is_inexact, non_finite, widened
from whynan.kernels.blocks import copy_into_blocks
from whynan.kernels.plain_forms import plain_form_of
from whynan.kernels.values import mostly_agree

# Bookkeeping that the fused optimizer and scaler kernels accept in float32 only.
ALWAYS_FLOAT32 = frozenset({"found_inf", "inv_scale", "grad_scale", "state_steps"})
# Above this, double precision on the CPU can take minutes, so a CUDA device does the work itself.
MOST_ELEMENTS_FOR_CPU = 2**25


def run_on_copies(call: OpCall, randomness: KeptRandomness | None = None) -> list[Tensor]:
    """The copies keep their strides, alignment and overlaps, so that the kernel takes the same path."""
    if plain_form_of(call) and not torch_compat.has_kernel(call.function, call.device.type):
        return run_portably(call, randomness)
    copies, _ = copy_into_blocks(call.arguments)
    with randomness or KeptRandomness.around(copies), _plain(call.device):
        return replace(call, arguments=copies).run()


def run_portably(call: OpCall, randomness: KeptRandomness | None = None) -> list[Tensor]:
    """Like `run_on_copies`, but a fused or vendor operator gives way to its plain form, perhaps with fewer outputs."""
    plain_form = plain_form_of(call)
    if plain_form is None:
        return run_on_copies(call, randomness)
    copies, _ = copy_into_blocks(call.with_defaults)
    with randomness or KeptRandomness.around(copies), _plain(call.device):
        return plain_form(copies)


def run_in_float64(call: OpCall) -> list[Tensor]:
    is_custom, elements = not call.traits.is_builtin, sum(tensor.numel() for tensor in call.tensors)
    # A custom kernel may take its device for granted, and would be handed pointers that it cannot use.
    stays = is_custom or (call.device.type == "cuda" and elements > MOST_ELEMENTS_FOR_CPU)
    wide = promoted(call if stays else call.on_cpu(), torch.float64)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # For factories, and for functions of integers.
    try:
        outputs = run_portably(wide)
    finally:
        torch.set_default_dtype(default)
    if is_custom and not all(map(_is_related, run_on_copies(call), outputs)):
        raise TypeError("its float64 result is unrelated to its usual one")
    return outputs


def promoted(call: OpCall, real: torch.dtype) -> OpCall:
    """The call with `real` for every floating-point dtype, and its complex form for every complex one."""

    def wider(dtype: torch.dtype) -> torch.dtype:
        return real if dtype.is_floating_point else real.to_complex() if dtype.is_complex else dtype

    def promote(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and name not in ALWAYS_FLOAT32:
            return leaf.detach().to(wider(leaf.dtype))
        if name == "half_to_float":
            return False
        return wider(leaf) if isinstance(leaf, torch.dtype) else leaf

    return call.changed(object, promote)


def _is_related(usual: Tensor, wide: Tensor) -> bool:
    """Native code that ignores the dtype reads doubles as floats, and returns nonsense without complaint."""
    if usual.shape != wide.shape:
        return False
    usual = dense(usual).cpu()
    return not is_inexact(usual) or mostly_agree(usual, widened(wide), ~non_finite(usual))


@contextlib.contextmanager
def _plain(device: torch.device) -> Iterator[None]:
    """The operands were already cast, and any warning was already given, when the operator first ran."""
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", device.type}:
            if torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
