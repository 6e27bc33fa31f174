"""What a maintainer would ask about a fault: the precision of the step, and the shapes at the birth."""

from __future__ import annotations

import torch

from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import HALF_TYPES
from whynan.capture.tape import Entry
from whynan.diagnose.diagnosis import Diagnosis
from whynan.records import Precision
from whynan.support.numbers import dtype_name
from whynan.support.trees import leaves
from whynan.trace.graph import Op, Value

# These come from the model. Any other number may come from the data, and is not recorded.
_OPTIONS = ("kernel_size", "stride", "padding", "dilation", "transposed", "groups", "dim", "is_causal", "align_corners")
_MOST_TENSORS_OF_A_LIST = 4


def operands_of(op: Op) -> dict[str, str]:
    described = {}
    for name, given in op.named.items():
        if values := leaves(given, Value):
            more = ", ..." if len(values) > _MOST_TENSORS_OF_A_LIST else ""
            described[name] = ", ".join(map(_tensor, values[:_MOST_TENSORS_OF_A_LIST])) + more
        elif name in _OPTIONS and op.traits.is_builtin and given is not None:
            described[name] = str(given)
    return described


def _tensor(value: Value) -> str:
    """A layout such as `channels_last` chooses another kernel."""
    view = value.view
    is_contiguous = torch.empty_strided(view.size, view.stride, device="meta").is_contiguous()
    return f"{dtype_name(view.dtype)} {list(view.size)}" + ("" if is_contiguous else f" strides {list(view.stride)}")


def precision_of(diagnosis: Diagnosis) -> Precision | None:
    """None without a tape, which is what tells whether autocast was on."""
    capture, module = diagnosis.capture, diagnosis.blame.where.module
    if not capture.has_tape:
        return None
    contexts = (Entry._make(entry).context for tape in capture.alarm.tapes for entry in tape.entries)
    autocast = {dtype for context in contexts for _, dtype in context.autocast}
    if not autocast and capture.provenance.inner_autocast_site is not None:
        # A tape has only the calls outside modules, so the dtype of a block inside one shows in its results alone.
        if diagnosis.reproduction is None:
            return None
        autocast = {value.dtype for op in diagnosis.trace.ops for value in op.outputs} & set(HALF_TYPES)
    weights = [] if diagnosis.optimizer is None else parameters_of(diagnosis.optimizer)
    weights += [] if module is None else capture.names.outermost(module).parameters()
    return Precision(
        autocast=tuple(sorted(map(dtype_name, autocast))),
        weights=tuple(sorted({dtype_name(weight.dtype) for weight in weights})),
        loss_scale=capture.alarm.scale,
    )
