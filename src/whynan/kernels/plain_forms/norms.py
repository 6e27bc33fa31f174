"""The vendors' batch norms, the pieces of SyncBatchNorm, and the fused RMS norm."""

from __future__ import annotations

import torch
from torch import Tensor

from whynan.kernels.plain_forms.form import Arguments, only_wanted

aten = torch.ops.aten


def batch_norm(named: Arguments, has_workspace: bool) -> list[Tensor]:
    order = ("input", "weight", "bias", "running_mean", "running_var", "training", "exponential_average_factor")
    outputs = aten.native_batch_norm(*(named[name] for name in order), named["epsilon"])
    workspace = [torch.empty(0, dtype=torch.uint8)] if has_workspace else []
    return [*outputs, *workspace, *(_running_statistics(named) if named["training"] else ())]


def batch_norm_backward(named: Arguments) -> list[Tensor]:
    # `save_var` holds the inverse deviation, as the native operator expects.
    order = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    return list(aten.native_batch_norm_backward(*(named[name] for name in order), True, named["epsilon"], [True] * 3))


def statistics(named: Arguments) -> list[Tensor]:
    values = _wide(named["input"])
    variance, mean = torch.var_mean(values, _all_but_channels(values), correction=0)
    return [mean, (variance + named["eps"]).rsqrt()]


def gathered_statistics(named: Arguments) -> list[Tensor]:
    """`mean` and `invstd` have a row for each rank."""
    means, eps, momentum = named["mean"], named["eps"], named["momentum"]
    counts = named["counts"] if "counts" in named else means.new_full(means.shape[:1], named["count"])
    counts = counts.to(means.dtype).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((named["invstd"] ** -2 - eps + (means - mean).square()) * counts).sum(0)
    for name, latest in (("running_mean", mean), ("running_var", squares / (total - 1))):
        if named[name] is not None:
            named[name].copy_(named[name] * (1 - momentum) + latest * momentum)
    return [mean, (squares / total + eps).rsqrt(), *_running_statistics(named)]


def normalised(named: Arguments) -> list[Tensor]:
    values = named["input"]
    output = _centred(named) * _per_channel(_gain(named), values)
    if named["bias"] is not None:
        output = output + _per_channel(named["bias"], values)
    return [output.to(values.dtype)]


def backward_sums(named: Arguments) -> list[Tensor]:
    upstream = _wide(named["grad_out"])
    axes = _all_but_channels(upstream)
    plain, weighted = upstream.sum(axes), (upstream * _centred(named)).sum(axes)
    dtype = plain.dtype if named["weight"] is None else named["weight"].dtype
    results = plain, weighted, (weighted * named["invstd"]).to(dtype), plain.to(dtype)
    return only_wanted(results, (named["input_g"], named["input_g"], named["weight_g"], named["bias_g"]))


def backward_elements(named: Arguments) -> list[Tensor]:
    values, total = named["input"], named["count"].sum()
    shift = _per_channel(named["sum_dy"] / total, values)
    slope = _per_channel(named["sum_dy_xmu"] / total * named["invstd"].square(), values)
    gradient = (_wide(named["grad_out"]) - shift - _centred(named) * slope) * _per_channel(_gain(named), values)
    return [gradient.to(values.dtype)]


def rms_norm_backward(named: Arguments) -> list[Tensor]:
    values, weight, shape = named["input"], named["weight"], named["normalized_shape"]
    leading = values.shape[: values.dim() - len(shape)]
    inverse = named["rstd"].reshape(*leading, *[1] * len(shape))
    upstream, unit = _wide(named["grad_out"]), _wide(values) * inverse
    scaled = upstream if weight is None else upstream * weight
    along_unit = (scaled * unit).mean(list(range(len(leading), values.dim())), keepdim=True)
    of_input = ((scaled - unit * along_unit) * inverse).to(values.dtype)
    of_weight = None if weight is None else (upstream * unit).sum_to_size(shape).to(weight.dtype)
    return only_wanted((of_input, of_weight), named["output_mask"])


def _running_statistics(named: Arguments) -> list[Tensor]:
    return [named[name] for name in ("running_mean", "running_var") if named[name] is not None]


def _wide(tensor: Tensor) -> Tensor:
    """These kernels compute half precision in float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [axis for axis in range(tensor.dim()) if axis != 1]


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


def _centred(named: Arguments) -> Tensor:
    return _wide(named["input"]) - _per_channel(named["mean"], named["input"])


def _gain(named: Arguments) -> Tensor:
    gain: Tensor = named["invstd"] if named["weight"] is None else named["invstd"] * named["weight"]
    return gain
