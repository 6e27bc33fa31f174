"""The vendors' recurrent layers, less their dropout between layers, and the fused cells."""

from __future__ import annotations

import torch
from torch import Tensor

from whynan.backend.switches import turned_off
from whynan.kernels.plain_forms.form import Arguments, gradients

# By `mode`, which cuDNN and MIOpen number alike.
_LAYERS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
# Each layer has this many tensors once it has biases, and one more with a projection.
_WEIGHTS_WITH_BIASES = 4


def layers(named: Arguments) -> list[Tensor]:
    kind, values = _LAYERS[named["mode"]], named["input"]
    state = (named["hx"], named["cx"]) if kind == "lstm" else named["hx"]
    has_biases = named["weight_stride0"] >= _WEIGHTS_WITH_BIASES
    common = state, named["weight"], has_biases, named["num_layers"], 0.0, named["train"], named["bidirectional"]
    # Or these calls would come back to a vendor's kernel.
    with turned_off(torch.backends.cudnn), turned_off(torch.backends.mkldnn):
        if named["batch_sizes"]:
            return list(getattr(torch, kind)(values, torch.tensor(named["batch_sizes"], device="cpu"), *common))
        return list(getattr(torch, kind)(values, *common, named["batch_first"]))


def layers_backward(named: Arguments) -> list[Tensor]:
    """The kernel gives the gradients of the input and of the state whether or not they were asked for."""
    of = ["input", "hx", *(["cx"] if _LAYERS[named["mode"]] == "lstm" else [])]
    of += ["weight"] if named["output_mask"][3] else []
    return gradients(layers, named, of, [named[name] for name in ("grad_output", "grad_hy", "grad_cy")])


def lstm_cell(named: Arguments) -> list[Tensor]:
    """Its workspace is the four gates, after their activations."""
    sums = _with_bias(named, "input") + _with_bias(named, "hidden")
    squashes = torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid
    enter, keep, candidate, show = gates = [f(part) for f, part in zip(squashes, sums.chunk(4, 1), strict=True)]
    cell = keep * named["cx"] + enter * candidate
    return [show * cell.tanh(), cell, torch.cat(gates, 1)]


def lstm_cell_backward(named: Arguments) -> list[Tensor]:
    enter, keep, candidate, show = named["workspace"].chunk(4, 1)
    shown = named["cy"].tanh()
    of_hidden, of_cell = (torch.zeros_like(shown) if named[n] is None else named[n] for n in ("grad_hy", "grad_cy"))
    of_cell = of_cell + _before_tanh(of_hidden * show, shown)
    parts = [
        _before_sigmoid(of_cell * candidate, enter),
        _before_sigmoid(of_cell * named["cx"], keep),
        _before_tanh(of_cell * enter, candidate),
        _before_sigmoid(of_hidden * shown, show),
    ]
    of_gates = torch.cat(parts, 1)
    return [of_gates, of_cell * keep, *([of_gates.sum(0)] if named["has_bias"] else [])]


def gru_cell(named: Arguments) -> list[Tensor]:
    """Its workspace is the three gates, the state before, and the state's share of the candidate."""
    from_input, from_state = _with_bias(named, "input").chunk(3, 1), _with_bias(named, "hidden").chunk(3, 1)
    reset, keep = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    workspace = torch.cat([reset, keep, candidate, named["hx"], from_state[2]], 1)
    return [candidate + keep * (named["hx"] - candidate), workspace]


def gru_cell_backward(named: Arguments) -> list[Tensor]:
    upstream = named["grad_hy"]
    reset, keep, candidate, before, share = named["workspace"].chunk(5, 1)
    of_candidate = _before_tanh(upstream * (1 - keep), candidate)
    of_gates = [_before_sigmoid(of_candidate * share, reset), _before_sigmoid(upstream * (before - candidate), keep)]
    of_input, of_state = torch.cat([*of_gates, of_candidate], 1), torch.cat([*of_gates, of_candidate * reset], 1)
    return [of_input, of_state, upstream * keep, *([of_input.sum(0), of_state.sum(0)] if named["has_bias"] else [])]


def _with_bias(named: Arguments, side: str) -> Tensor:
    gates: Tensor = named[f"{side}_gates"]
    bias: Tensor | None = named[f"{side}_bias"]
    return gates if bias is None else gates + bias


def _before_sigmoid(gradient: Tensor, output: Tensor) -> Tensor:
    return gradient * output * (1 - output)


def _before_tanh(gradient: Tensor, output: Tensor) -> Tensor:
    return gradient * (1 - output.square())
