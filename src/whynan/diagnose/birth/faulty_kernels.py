"""Where else in the step a faulty kernel fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.capture.capture import Capture
from whynan.diagnose.facts import Note
from whynan.kernels.verdict import fails_on_harmless_operands
from whynan.support.trees import map_leaves
from whynan.trace.graph import Op, Trace, Value
from whynan.trace.slicing import Chain, Link

# Each costs one run of the operator. A recurrent model may call it thousands of times.
_MOST_CALLS_TRIED = 200
_NAMED_LAYERS = 3


def other_failures(capture: Capture, trace: Trace, chain: Chain, birth: Link) -> Iterator[Note]:
    """The chain passes only some of them, as along a U-Net's skip connection, so each later call is tried."""
    first = birth.point.op
    later = [op for op in trace.ops[first.index + 1 :] if op.function is first.function and op.traits.is_builtin]
    suspects = [op for op in later if op.outputs and op.outputs[0].was_bad and op not in chain.later_failures]
    failing = [*chain.later_failures, *filter(_fails_by_itself, suspects[:_MOST_CALLS_TRIED])]
    if not failing:
        return
    layers = [capture.names.of(op.where.module) for op in sorted((first, *failing), key=lambda op: op.index)]
    if not all(layers) or len(set(layers)) < len(layers):
        yield Note("fails again", calls=len(layers))
        return
    named = ", ".join(f"`{layer}`" for layer in layers[1 : 1 + _NAMED_LAYERS])
    yield Note("layers fail too", named + (" and more" if layers[1 + _NAMED_LAYERS :] else ""), calls=len(layers))


def _fails_by_itself(op: Op) -> bool:
    # Only the count is at stake, so one that cannot be run is left out of it.
    with contextlib.suppress(Exception):
        return fails_on_harmless_operands(op.function, *map_leaves((op.args, op.kwargs), Value, _data_or_zeros))
    return False


def _data_or_zeros(value: Value) -> Tensor:
    """What was dropped to save memory lay behind the birth, and its NaN would be made 0 anyway."""
    data = value.data
    return torch.zeros(value.size, dtype=value.dtype, device=value.device) if data is None else data
