"""Where a spike's value first left the range that the same operator has in a healthy run of the step."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from whynan.capture.capture import Capture
from whynan.replay.experiments import Replacing
from whynan.replay.reproducer import Reproducer
from whynan.trace import trail as trails
from whynan.trace.graph import Op, Point, Trace
from whynan.trace.probe import Operand, Probe
from whynan.trace.trail import Hop, Sought, Trail

# Only the ranges of the healthy run are wanted, so it keeps next to no values.
_BUDGET = 1 << 20
# Besides the divisions, the operators that can make a large result of ordinary operands, and what to seek of those.
_STEEP: dict[str, Sought] = {
    **dict.fromkeys(("exp", "expm1", "exp2", "cosh", "sinh"), "large"),
    **dict.fromkeys(("log", "log2", "log10"), "small"),
    **dict.fromkeys(("tan", "atanh", "logit", "logit_backward", "log1p", "lgamma", "digamma"), "value"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_backward", "fused_rms_norm"), "value"),
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"), "value"),
    **dict.fromkeys(("linalg_inv_ex", "linalg_solve_ex", "linalg_solve_triangular", "cholesky_solve"), "value"),
}


class Healthy(NamedTuple):
    """The largest magnitudes in a healthy run: of each operator's results, and of each field of the batch."""

    results: dict[object, float]
    fields: dict[str, float]


class Departure(NamedTuple):
    """The furthest operator on the trail whose result is far above the healthy one."""

    hop: Hop
    position: int
    usual: float
    # For an operator that amplified an ordinary value: its operand, the element of that, and what about it matters.
    amplified: tuple[Operand, int, Sought] | None

    @property
    def point(self) -> Point:
        assert self.hop.element is not None
        return Point(self.hop.op, self.hop.value, self.hop.element)


def healthy_ranges(capture: Capture, variation: Replacing | None) -> Healthy:
    trace = Reproducer(capture, variation, budget=_BUDGET).run().trace
    healthy = Healthy({}, {})
    for op in trace.ops:
        for number, value in enumerate(op.outputs):
            key = _identity(op, number)
            healthy.results[key] = max(healthy.results.get(key, 0.0), -value.low, value.high)
    for seed in trace.seeds:
        if (data := seed.value.data) is not None and data.is_floating_point() and data.numel():
            # A loader's batch is traced as it was held, before any change to it.
            data = data if variation is None else variation.replaced(data)
            healthy.fields[seed.name] = max(healthy.fields.get(seed.name, 0.0), float(data.abs().max()))
    return healthy


def find(trace: Trace, trail: Trail, healthy: Healthy, margin: float) -> Departure | None:
    large = list(itertools.takewhile(lambda hop: hop.sought == "large", trail.hops))
    for position, hop in reversed(list(enumerate(large))):
        usual = healthy.results.get(_identity(hop.op, hop.op.outputs.index(hop.value)))
        if usual is not None and abs(hop.number) > margin * usual:
            found = Departure(hop, position, usual, None)
            trace.load(hop.op)
            return found._replace(amplified=_amplified(Probe(found.point)))
    return None


def _amplified(probe: Probe) -> tuple[Operand, int, Sought] | None:
    choice = trails.choose(probe, "large")
    if choice is not None and choice[2] in ("small", "zero"):
        return choice
    if (sought := _STEEP.get(probe.op.name)) is None:
        return None
    choice = trails.choose(probe, "value")
    return None if choice is None else (*choice[:2], sought)


def _identity(op: Op, output: int) -> object:
    where = op.where
    return op.name, output, where.site, where.library, where.node, id(where.module)
