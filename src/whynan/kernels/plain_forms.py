"""Portable implementations of fused and vendor operators, which exist only for some devices and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from whynan.backend.operators import ATTENTION, ATTENTION_BACKWARD, MASK_PARAMETERS

Arguments = Mapping[str, Any]
PlainForm = Callable[[Arguments], list[Tensor]]


def plain_form_of(name: str) -> PlainForm | None:
    """A function of the operator's named arguments that gives its leading outputs."""
    if name in ATTENTION:
        return lambda named: [_attention(named), _log_sum_exp(named)]
    if name in ATTENTION_BACKWARD:
        return _attention_backward
    return {"cudnn_batch_norm": _batch_norm, "cudnn_batch_norm_backward": _batch_norm_backward}.get(name)


def attention_mask(named: Arguments) -> Tensor | None:
    return next((named[name] for name in MASK_PARAMETERS if named.get(name) is not None), None)


def _whole_mask(named: Arguments) -> Tensor | None:
    """The fused kernels take a mask and `is_causal` at once; the maths path does not."""
    query, mask = named["query"], attention_mask(named)
    if not named["is_causal"]:
        return mask
    future: Tensor = query.new_full((query.shape[-2], named["key"].shape[-2]), -torch.inf).triu(1)
    return future if mask is None else mask + future


def _attention(named: Arguments) -> Tensor:
    query, key = named["query"], named["key"]
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            named["value"],
            _whole_mask(named),
            scale=named["scale"],
            enable_gqa=query.shape[-3] != key.shape[-3],
        )


def _log_sum_exp(named: Arguments) -> Tensor:
    dtype = torch.promote_types(named["query"].dtype, torch.float32)
    query, key, mask = named["query"].to(dtype), named["key"].to(dtype), _whole_mask(named)
    scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    scores: Tensor = query @ key.repeat_interleave(query.shape[-3] // key.shape[-3], -3).mT * scale
    return (scores if mask is None else scores + mask).logsumexp(-1)


def _attention_backward(named: Arguments) -> list[Tensor]:
    gradient = next(iter(named.values()))
    with torch.inference_mode(False), torch.enable_grad():
        inputs = {name: named[name].clone().requires_grad_() for name in ("query", "key", "value")}
        return list(torch.autograd.grad(_attention({**named, **inputs}), list(inputs.values()), gradient))


def _batch_norm(named: Arguments) -> list[Tensor]:
    order = ("input", "weight", "bias", "running_mean", "running_var", "training", "exponential_average_factor")
    outputs = torch.ops.aten.native_batch_norm(*(named[name] for name in order), named["epsilon"])
    workspace = torch.empty(0, dtype=torch.uint8)
    return [*outputs, workspace, *(named[name] for name in ("running_mean", "running_var") if named[name] is not None)]


def _batch_norm_backward(named: Arguments) -> list[Tensor]:
    # cuDNN's `save_var` holds the inverse deviation, as the native operator expects.
    order = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    operands = [named[name] for name in order]
    return list(torch.ops.aten.native_batch_norm_backward(*operands, True, named["epsilon"], [True] * 3))
