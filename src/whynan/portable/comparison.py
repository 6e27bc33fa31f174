"""Find the first operator at which a replay departs from its recording."""

from __future__ import annotations

import math

import torch

from whynan.backend.operators import CONVOLUTIONS, MATMULS
from whynan.portable.machine import Machine, Shapes
from whynan.portable.stored_trace import StoredOp, Summary
from whynan.portable.views import inputs_of, summary_of
from whynan.trace.view import View

# A card may multiply float32 as TF32, which has the digits of float16.
_TF32_EPSILON = torch.finfo(torch.float16).eps
_MAY_USE_TF32 = (*CONVOLUTIONS, *MATMULS, "cudnn_rnn")


class RangeComparison:
    """Whether the range of each output is the recorded one, to within rounding."""

    def __init__(self) -> None:
        # The coarsest rounding that each storage has been through, on either machine. A float32 loss computed from
        # float16 activations is only as repeatable as float16.
        self._epsilon: dict[int, float] = {}
        # The shape of each storage that began as garbage. Until it is filled, its pieces may still hold some.
        self._began_as_garbage: dict[int, tuple[int, ...]] = {}

    def difference(self, recorded: StoredOp, op: StoredOp, shapes: Shapes, machine: Machine) -> tuple[str, str] | None:
        """What was recorded and what is here, in words. Call it after each operator in turn."""
        if op.call.traits.is_empty:
            self._began_as_garbage |= {view.storage: view.size for view in op.outputs}
            return None
        views = (*inputs_of(recorded), *recorded.outputs, *op.outputs)
        epsilon = max((self._epsilon_of(view) for view in views), default=0.0)
        if op.call.name in _MAY_USE_TF32 and any(view.device.type == "cuda" for view in views):
            epsilon = max(epsilon, _TF32_EPSILON)
        self._epsilon |= {view.storage: epsilon for view in op.outputs}
        outputs = list(zip(op.outputs, shapes, op.summaries, strict=True))
        for view, shape, expected in outputs[:1] if op.call.traits.returns_workspace else outputs:
            if shape is None or self._began_as_garbage.get(view.storage, view.size) != view.size:
                continue
            if shape != view.size:
                return f"shape {list(view.size)}", f"shape {list(shape)}"
            if expected and (found := summary_of(machine.tensor(view))) and not _agree(expected, found, epsilon):
                return _describe(expected), _describe(found)
        return None

    def _epsilon_of(self, view: View) -> float:
        own = torch.finfo(view.dtype).eps if view.dtype.is_floating_point or view.dtype.is_complex else 0.0
        return max(own, self._epsilon.get(view.storage, 0.0))


def _holds_nan(summary: Summary) -> bool:
    return math.isnan(summary.low) or math.isnan(summary.high)


def _agree(a: Summary, b: Summary, epsilon: float) -> bool:
    """Whether both ends match in about half of the dtype's digits, which leaves room for another order of summation."""
    if _holds_nan(a) or _holds_nan(b):
        return _holds_nan(a) and _holds_nan(b)
    scale = max((abs(end) for end in (a.low, a.high, b.low, b.high) if math.isfinite(end)), default=0.0)
    slack = math.sqrt(epsilon) * scale + epsilon
    return all(x == y or abs(x - y) <= slack for x, y in ((a.low, b.low), (a.high, b.high)))


def _describe(summary: Summary) -> str:
    if _holds_nan(summary):
        return "NaN"
    return (
        f"{summary.low:.9g}" if summary.low == summary.high else f"values from {summary.low:.9g} to {summary.high:.9g}"
    )
