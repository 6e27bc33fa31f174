"""How large an operator's intermediates can get.

Only operators without a singular point are listed. Small operands prove nothing about a division, a logarithm, an
exponential or a factorisation: those fail through underflow, rounding or cancellation where float64 does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from whynan.backend.op_call import OpCall
from whynan.backend.operators import ATTENTION, ATTENTION_BACKWARD, CONVOLUTIONS, MASK_PARAMETERS, MATMULS
from whynan.backend.tensors import dense, is_inexact, widened
from whynan.backend.torch_compat import schema_of
from whynan.kernels.plain_forms.attention import attention_mask
from whynan.kernels.reruns import run_in_float64
from whynan.support.trees import leaves

# Takes the call, the output's index and the element. None when these operands lie near a singular point after all.
Bound = Callable[[OpCall, int, tuple[int, ...]], float | None]

# The scalar arguments that scale a sum of products.
MULTIPLIERS = ("alpha", "beta", "value", "other", "scalar", "scalars")


def largest_intermediate(call: OpCall, output: int, element: tuple[int, ...]) -> float | None:
    """No square, sum or product on the way to this element exceeds it. None for an operator that is not listed."""
    bound = BOUNDS.get(call.name) if call.traits.is_builtin else None
    if bound is None or any(not tensor.numel() for tensor in leaves(call.inputs, Tensor)[:1]):
        return None
    return bound(call, output, element)


def largest_operand(call: OpCall) -> float:
    """Over tensors and scalars. Infinite if one is not finite."""
    kinds = {argument.name: str(argument.type) for argument in schema_of(call.function).arguments}
    sizes = [0.0]
    for name, value in call.inputs.items():
        if name in MASK_PARAMETERS and value is not None:
            # However low a mask goes, only the highest entry of each row reaches the softmax's denominator.
            value = value.amax(-1)
        if any(kind in kinds[name] for kind in ("Tensor", "number", "float", "complex")):
            sizes += [_magnitude(leaf) for leaf in leaves(value)]
    return max(sizes)


def crude_bound(call: OpCall, degree: int = 2) -> float:
    """As if every element were the largest, and all were multiplied `degree` at a time and added up."""
    terms = max((tensor.numel() for tensor in leaves(call.inputs, Tensor)), default=1)
    return terms * _power(largest_operand(call), degree)


def largest_partial_sum(call: OpCall, output: int, element: tuple[int, ...]) -> float:
    """For an operator that only adds: what any order of the additions can reach, the sum of the terms' sizes."""
    sizes = call.changed(Tensor, lambda _, tensor: tensor.abs() if tensor.is_floating_point() else tensor)
    return abs(float(run_in_float64(sizes)[output][element]))


def _magnitude(value: Any) -> float:
    if isinstance(value, Tensor):
        if not value.numel():
            return 0.0
        value = (dense(value) if value.element_size() > 1 and is_inexact(value) else widened(value)).abs().max().item()
    if not isinstance(value, int | float | complex):
        return 0.0
    return math.inf if math.isnan(abs(value)) else float(abs(value))


def _power(size: float, degree: int) -> float:
    return math.prod([max(size, 1.0)] * degree)  # `**` raises where this gives infinity.


def _sum_of_products(call: OpCall, output: int, element: tuple[int, ...]) -> float:
    """With every sign made positive nothing cancels, so the result exceeds each partial sum in any order."""

    def positive(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            size = leaf.abs().to(leaf.dtype) if is_inexact(leaf) else leaf
            return size.clamp(min=1) if name in MULTIPLIERS and size.ndim == 0 and size.is_floating_point() else size
        return max(abs(leaf), 1) if name in MULTIPLIERS and isinstance(leaf, int | float | complex) else leaf

    total = _magnitude(dense(run_in_float64(call.changed(object, positive))[output])[element])
    # The float64 run goes through the suspect kernel too, and may be no better.
    return total if math.isfinite(total) else crude_bound(call, 3)


def _average(call: OpCall, output: int, element: tuple[int, ...]) -> float:
    source = leaves(call.inputs, Tensor)[0]
    return _sum_of_products(call, output, element) * (source.numel() if call.name == "mean" else _plane(source))


def _plane(tensor: Tensor) -> int:
    return math.prod(tensor.shape[2 if tensor.ndim > 3 else 1 :])


def _pointwise(degree: int, terms: int = 2) -> Bound:
    return lambda call, output, element: terms * _power(largest_operand(call), degree)


def _reduction(degree: int) -> Bound:
    return lambda call, output, element: crude_bound(call, degree)


def _softmax(call: OpCall, output: int, element: tuple[int, ...]) -> float:
    """Once the row's maximum is taken off, no term exceeds 1."""
    scores = call.with_defaults["self"]
    return float(scores.shape[call.with_defaults["dim"]]) if scores.ndim else 1.0


def _norm(call: OpCall, output: int, element: tuple[int, ...]) -> float | None:
    named = call.with_defaults
    source, variance = named["input"], named.get("running_var")
    eps = named["eps" if "eps" in named else "epsilon"]
    if not torch.tensor(eps, dtype=torch.float64).to(source.dtype).item() > 0:
        return None
    if variance is not None and (variance < 0).any():
        return None
    squares = widened(source).square()
    if "normalized_shape" in named:
        groups = squares.reshape(-1, math.prod(named["normalized_shape"]))
    elif "group" in named:
        groups = squares.reshape(named["N"] * named["group"], -1)
    else:
        groups = squares.transpose(0, 1).flatten(1)
    if groups.shape[1] < 2:  # An unbiased variance divides by zero.
        return None
    centred = _magnitude(source) + max(_magnitude(source), _magnitude(named.get("running_mean")))
    scaled = max(centred, 1.0) * max(_magnitude(named["weight"]), 1.0) / math.sqrt(min(eps, 1.0))
    return max(_magnitude(groups.sum(1)), scaled + _magnitude(named["bias"]))


def _batch_norm_backward(call: OpCall, output: int, element: tuple[int, ...]) -> float | None:
    # In training the saved statistics are operands and the rest is a polynomial; otherwise it takes a root.
    return crude_bound(call, 7) if call.with_defaults.get("train", True) else None


def _attention(call: OpCall, output: int, element: tuple[int, ...]) -> float:
    named = call.with_defaults
    query, key, mask = named["query"], named["key"], attention_mask(named)
    scores = query.shape[-1] * _magnitude(query) * _magnitude(key) * max(_magnitude(named["scale"]), 1.0)
    scores += 0.0 if mask is None else _magnitude(mask.amax(-1))
    return float(max(scores, key.shape[-2] * max(_magnitude(named["value"]), 1.0)))


def has_row_with_nothing_to_attend_to(call: OpCall) -> bool:
    """Back ends differ here by convention, some giving NaN and some 0, and none is at fault."""
    named = call.with_defaults
    mask = attention_mask(named) if call.name in ATTENTION + ATTENTION_BACKWARD else None
    if mask is None:
        return False
    shape = (*mask.shape[:-2], named["query"].shape[-2], named["key"].shape[-2])
    visible = (mask > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask).expand(shape)
    return not bool((visible.tril() if named["is_causal"] else visible).any(-1).all())


def _with_backward(names: Iterable[str]) -> list[str]:
    return [variant for name in names for variant in (name, f"{name}_backward")]


def _table(*rows: tuple[Bound, Iterable[str]]) -> dict[str, Bound]:
    table: dict[str, Bound] = {}
    for bound, names in rows:
        for name in names:
            if table.setdefault(name, bound) is not bound:
                raise ValueError(f"{name} has two bounds")
    return table


_RESAMPLINGS = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")

# A degree is the most operands that the operator's formula multiplies together.
BOUNDS = _table(
    (_sum_of_products, MATMULS + CONVOLUTIONS),
    (_sum_of_products, ("add", "mul", "sum", "cumsum", "index_add", "scatter_add", "embedding_dense_backward")),
    (_sum_of_products, _with_backward(f"upsample_{kind}" for kind in _RESAMPLINGS)),
    (_sum_of_products, ("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")),
    (_average, ("mean", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")),
    (_pointwise(1), ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d")),
    (_pointwise(1), ("relu", "threshold_backward", "hardtanh", "clamp", "abs", "neg", "maximum", "minimum")),
    (_pointwise(1), ("sigmoid", "tanh", "silu", "sin", "cos", "erf")),
    (_pointwise(1), ("clone", "cat", "stack", "where", "index", "index_select", "gather", "embedding")),
    (_pointwise(1, terms=16), ("upsample_bicubic2d",)),
    (_pointwise(2), ("sub", "leaky_relu", "leaky_relu_backward", "hardswish", "silu_backward")),
    (_pointwise(3), ("gelu", "sigmoid_backward", "tanh_backward", "addcmul")),
    (_pointwise(4), ("gelu_backward",)),
    (_softmax, ("softmax", "log_softmax")),
    (_reduction(3), ("softmax_backward_data",)),
    (_norm, ("native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm")),
    (_norm, ("native_batch_norm_legit", "native_batch_norm_legit_no_training")),
    (_reduction(7), ("native_layer_norm_backward", "native_group_norm_backward")),
    (_batch_norm_backward, ("native_batch_norm_backward", "cudnn_batch_norm_backward")),
    (_attention, ATTENTION),
)
