"""The one table from an operator that only some devices have to its plain form, with the forms of a few lines."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from whynan.backend.op_call import OpCall
from whynan.backend.operators import MATRIX_PRODUCTS
from whynan.kernels.plain_forms import attention, norms, recurrent
from whynan.kernels.plain_forms.form import Arguments, PlainForm, gradients, only_wanted

aten = torch.ops.aten


def plain_form_of(call: OpCall) -> PlainForm | None:
    if not call.traits.is_builtin:
        return None
    # Of a matrix product, only the overloads that widen the result belong to a device.
    is_ordinary_product = call.name in MATRIX_PRODUCTS and "out_dtype" not in call.traits.parameters
    return None if is_ordinary_product else FORMS.get(call.name)


def _convolution(named: Arguments, has_relu: bool = False) -> list[Tensor]:
    values, weight = named["self"], named["weight"]
    is_transposed, spacing = "output_padding" in named, (named["stride"], named["padding"], named["dilation"])
    # Those without `groups` are depthwise.
    extra, groups = named.get("output_padding", [0] * (weight.dim() - 2)), named.get("groups", values.shape[1])
    output = aten.convolution(values, weight, named.get("bias"), *spacing, is_transposed, extra, groups)
    if "z" in named:
        output = output.add(named["z"], alpha=1 if named["alpha"] is None else named["alpha"])
    return [output.relu() if has_relu else output]


def _ctc_loss(named: Arguments) -> list[Tensor]:
    """The vendors' kernels return the gradient with the loss, where torch's own returns a table to compute it from."""
    lengths = [torch.as_tensor(named[name]).tolist() for name in ("input_lengths", "target_lengths")]
    operands = named["log_probs"], named["targets"].to(named["log_probs"].device), *lengths
    options = named["blank"], named["zero_infinity"]
    losses, table = aten._ctc_loss(*operands, *options)
    return [losses, aten._ctc_loss_backward(torch.ones_like(losses), *operands, losses, table, *options)]


def _grid_sample(named: Arguments) -> list[Tensor]:
    # cuDNN has only bilinear sampling, with zeros outside and the corners aligned.
    return [aten.grid_sampler_2d(named["self"], named["grid"], 0, 0, True)]


def _grid_sample_backward(named: Arguments) -> list[Tensor]:
    operands = named["grad_output"], named["self"], named["grid"]
    return list(aten.grid_sampler_2d_backward(*operands, 0, 0, True, [True, True]))


def _affine_grid(named: Arguments) -> list[Tensor]:
    return [aten.affine_grid_generator(named["theta"], [named[axis] for axis in "NCHW"], True)]


def _affine_grid_backward(named: Arguments) -> list[Tensor]:
    return [aten.affine_grid_generator_backward(named["grad"], [named[axis] for axis in "NCHW"], True)]


def _fused_dropout(named: Arguments) -> list[Tensor]:
    # Here `p` is the share that is kept.
    output, mask = aten.native_dropout(named["self"], 1 - named["p"], True)
    return [output, mask.to(torch.uint8)]


def _masked_scale(named: Arguments) -> list[Tensor]:
    return [aten.native_dropout_backward(named["self"], named["mask"].bool(), named["scale"])]


def _widened_product(named: Arguments, name: str) -> list[Tensor]:
    dtype = named["out_dtype"]
    operands = [value.to(dtype) for key, value in named.items() if isinstance(value, Tensor) and key != "out"]
    factors = {key: named[key] for key in ("alpha", "beta") if key in named}
    return [getattr(torch, name)(*operands, **factors)]


def _linear_backward(named: Arguments) -> list[Tensor]:
    upstream, values = named["grad_output"], named["self"]
    rows = upstream.reshape(-1, upstream.shape[-1])
    of_weight = rows.mT @ values.reshape(-1, values.shape[-1])
    return only_wanted((upstream @ named["weight"], of_weight, rows.sum(0)), named["output_mask"])


def _matmul_backward(named: Arguments) -> list[Tensor]:
    both = gradients(lambda given: [given["self"] @ given["other"]], named, ("self", "other"), [named["grad"]])
    return only_wanted(both, named["mask"])


def _max_pool_backward(named: Arguments) -> list[Tensor]:
    options: dict[str, Any] = {key: named[key] for key in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")}
    return gradients(
        lambda given: [functional.max_pool2d(given["self"], **options)], named, ["self"], [named["grad_output"]]
    )


def _attention(names: tuple[str, str], **options: Any) -> dict[str, PlainForm]:
    return {names[0]: partial(attention.forward, **options), names[1]: partial(attention.backward, **options)}


def _scaled_dot_product(kernel: str, **options: Any) -> dict[str, PlainForm]:
    return _attention((f"scaled_dot_product_{kernel}", f"scaled_dot_product_{kernel}_backward"), **options)


# By `Traits.name`.
FORMS: dict[str, PlainForm] = {
    **dict.fromkeys(("cudnn_convolution", "cudnn_convolution_transpose"), _convolution),
    **dict.fromkeys(("miopen_convolution", "miopen_convolution_transpose"), _convolution),
    **dict.fromkeys(("miopen_depthwise_convolution", "conv_depthwise2d", "conv_depthwise3d"), _convolution),
    **dict.fromkeys(("cudnn_convolution_relu", "cudnn_convolution_add_relu"), partial(_convolution, has_relu=True)),
    **dict.fromkeys(("miopen_convolution_relu", "miopen_convolution_add_relu"), partial(_convolution, has_relu=True)),
    "cudnn_batch_norm": partial(norms.batch_norm, has_workspace=True),
    "miopen_batch_norm": partial(norms.batch_norm, has_workspace=False),
    **dict.fromkeys(("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), norms.batch_norm_backward),
    "batch_norm_stats": norms.statistics,
    **dict.fromkeys(("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"), norms.gathered_statistics),
    "batch_norm_elemt": norms.normalised,
    "batch_norm_backward_reduce": norms.backward_sums,
    "batch_norm_backward_elemt": norms.backward_elements,
    "fused_rms_norm_backward": norms.rms_norm_backward,
    **dict.fromkeys(("cudnn_rnn", "miopen_rnn"), recurrent.layers),
    **dict.fromkeys(("cudnn_rnn_backward", "miopen_rnn_backward"), recurrent.layers_backward),
    "cudnn_init_dropout_state": lambda _: [],
    "thnn_fused_lstm_cell": recurrent.lstm_cell,
    "thnn_fused_lstm_cell_backward_impl": recurrent.lstm_cell_backward,
    "thnn_fused_gru_cell": recurrent.gru_cell,
    "thnn_fused_gru_cell_backward": recurrent.gru_cell_backward,
    **dict.fromkeys(("cudnn_ctc_loss", "miopen_ctc_loss"), _ctc_loss),
    "cudnn_grid_sampler": _grid_sample,
    "cudnn_grid_sampler_backward": _grid_sample_backward,
    "cudnn_affine_grid_generator": _affine_grid,
    "cudnn_affine_grid_generator_backward": _affine_grid_backward,
    **_scaled_dot_product("flash_attention", corner="last"),
    **_scaled_dot_product("flash_attention_for_cpu"),
    **_scaled_dot_product("efficient_attention"),
    **_scaled_dot_product("cudnn_attention"),
    **_scaled_dot_product("fused_attention_overrideable"),
    **_attention(("flash_attention_forward", "flash_attention_backward"), corner="last", is_time_first=True),
    **_attention(("efficient_attention_forward", "efficient_attention_backward"), is_time_first=True),
    **_attention(("cudnn_attention_forward", "cudnn_attention_backward")),
    "fused_dropout": _fused_dropout,
    "masked_scale": _masked_scale,
    **{name: partial(_widened_product, name=name) for name in MATRIX_PRODUCTS},
    # These three are MPS's.
    "linear_backward": _linear_backward,
    "matmul_backward": _matmul_backward,
    "max_pool2d_backward": _max_pool_backward,
}
