"""The fused attention kernels, through the maths path. Their dropout is left out: no other code draws its mask."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from whynan.backend.operators import MASK_PARAMETERS
from whynan.kernels.plain_forms.form import Arguments, NoPlainForm, gradients

# With more keys than queries, a causal mask's diagonal starts at the first key or ends at the last.
Corner = Literal["first", "last"]

_OPERANDS = ("query", "key", "value")
_BIASES = (*MASK_PARAMETERS, "bias")
_LACKING = {
    "sequences packed end to end": ("cum_seq_q", "cu_seqlens_q", "seqlen_k", "seqused_k", "block_table"),
    "ALiBi": ("alibi_slopes",),
    "quantized operands": ("q_descale", "k_descale", "v_descale"),
}
_WINDOWS = ("window_size", "window_size_left", "window_size_right")
# The values of `custom_mask_type`.
_NOT_CAUSAL, _CAUSAL_TO_LAST = 0, 2


def attention_mask(named: Arguments) -> Tensor | None:
    return next((named[name] for name in MASK_PARAMETERS if named.get(name) is not None), None)


def forward(named: Arguments, corner: Corner = "first", is_time_first: bool = False) -> list[Tensor]:
    """The output and the log-sum-exp. `is_time_first` is for a kernel that takes [batch, time, head, feature]."""
    _refuse_options(named)
    query, key, value = (named[name].transpose(1, 2) if is_time_first else named[name] for name in _OPERANDS)
    mask, groups = _whole_mask(named, query, key, corner), query.shape[-3] // key.shape[-3]
    with sdpa_kernel(SDPBackend.MATH):
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=named["scale"], enable_gqa=groups != 1
        )
    wide = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    scores = query.detach().to(wide) @ key.detach().to(wide).repeat_interleave(groups, -3).mT * scale
    log_sum_exp = (scores if mask is None else scores + mask.detach()).logsumexp(-1)
    return [output.transpose(1, 2) if is_time_first else output, log_sum_exp]


def backward(named: Arguments, corner: Corner = "first", is_time_first: bool = False) -> list[Tensor]:
    is_bias_learnt = named.get("bias_requires_grad") or named.get("grad_input_mask", [False] * 4)[3]
    biases = [name for name in _BIASES if is_bias_learnt and named.get(name) is not None]
    upstream = named["grad_out"] if "grad_out" in named else named["grad_out_"]
    return gradients(lambda copies: forward(copies, corner, is_time_first), named, [*_OPERANDS, *biases], [upstream])


def _refuse_options(named: Arguments) -> None:
    for option, names in _LACKING.items():
        if any(named.get(name) is not None and named[name].numel() for name in names):
            raise NoPlainForm(option)
    if any(named.get(name) not in (None, -1) for name in _WINDOWS):
        raise NoPlainForm("a sliding window")


def _whole_mask(named: Arguments, query: Tensor, key: Tensor, corner: Corner) -> Tensor | None:
    """The fused kernels take a mask and `is_causal` at once; the maths path does not."""
    mask: Tensor | None = next((named[name] for name in _BIASES if named.get(name) is not None), None)
    mask_type = named.get("custom_mask_type", _NOT_CAUSAL)
    if not named.get("is_causal") and mask_type == _NOT_CAUSAL:
        return mask
    queries, keys = query.shape[-2], key.shape[-2]
    shift = keys - queries if corner == "last" or mask_type == _CAUSAL_TO_LAST else 0
    future = query.new_full((queries, keys), -torch.inf).triu(1 + shift)
    return future if mask is None else mask + future
