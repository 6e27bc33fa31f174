"""Find the non-finite value that a crash was about."""

from __future__ import annotations

from traceback import walk_tb

from torch import Tensor

from whynan.capture.symptoms import Crash
from whynan.source.syntax import span_of
from whynan.trace.elements import comparable, worst_element
from whynan.trace.graph import Element, Op, Trace, Value

# How far back from a crash a non-finite value can still be what the failing check looked at.
_OPS_BEFORE_CRASH = 40
_LINES_UNDER_A_TEST = 2
# With a NaN these are false, so a check fails or a selection comes out empty.
_COMPARISONS = ("gt", "ge", "lt", "le")
_FILLS = ("fill", "zero", "copy")


def value_behind(crash: Crash, trace: Trace) -> tuple[Value, Element] | None:
    return shown_to_cause(trace, crash.error) if crash.is_unexplained else named_by_message(trace)


def named_by_message(trace: Trace) -> tuple[Value, Element] | None:
    """What the failing operator was given, or else the bad value that was looked at last."""
    recent = [value for op in trace.ops[-_OPS_BEFORE_CRASH:] for value in _values_read_by(op)]
    recent += [value for value in trace.readouts if value.time > len(trace.ops) - _OPS_BEFORE_CRASH]
    recent.sort(key=lambda value: -value.time)
    for candidates in ([] if trace.failed is None else trace.failed.inputs, recent):
        usable = [(value, value.data) for value in candidates if value.is_inexact and value.data is not None]
        for value, data in sorted(usable, key=lambda pair: not comparable(pair[1]).isnan().any()):
            if (element := worst_element(data)) is not None:
                return value, element
    return None


def _values_read_by(op: Op) -> list[Value]:
    """Initialisation writes over fresh memory, which may hold anything."""
    is_filling = "self" in op.traits.written and (op.traits.is_random or op.name in _FILLS)
    return [] if op.traits.is_view else op.inputs[1:] if is_filling else op.inputs


def shown_to_cause(trace: Trace, error: BaseException | None) -> tuple[Value, Element] | None:
    """For a message that speaks of something else, such as an index: a NaN from which the failure demonstrably came."""
    failed, is_failed_check = trace.failed, _follows_last_operator(trace, error)
    if failed is not None and (found := _first_nan(failed)) is not None and _runs_without_nan(failed):
        return found
    if failed is not None:
        suspects = [value for value in failed.inputs if not (value.is_inexact and value.numel)]
        may_be_comparison = any(not value.numel for value in suspects)
    else:
        for op in trace.ops[-1:] if is_failed_check else ():
            if op.name in ("equal", "allclose") and (found := _first_nan(op)) is not None:
                return found
        # A module's own readout is an operator with no output.
        read = [*trace.readouts, *(value for op in trace.ops[-1:] if not op.outputs for value in op.inputs)]
        suspects = [value for value in read if is_failed_check and value.time >= len(trace.ops) - 1]
        may_be_comparison = True
    for _ in range(_OPS_BEFORE_CRASH):
        if not suspects:
            break
        for op, written in trace.writers_of(suspects.pop())[:1]:
            is_cast = op.name == "to_copy" and written.dtype.itemsize > 1 and not written.is_inexact
            if (is_cast or (may_be_comparison and op.name in _COMPARISONS)) and (found := _first_nan(op)) is not None:
                return found
            suspects += [value for value in op.inputs if not (value.is_inexact and value.numel)]
    return None


def _follows_last_operator(trace: Trace, error: BaseException | None) -> bool:
    """Whether it was raised on the line of the last operator, or in the few lines under a test on that line."""
    site = trace.ops[-1].where.site if trace.ops else None
    if site is None or error is None:
        return False
    lines = (line for frame, line in walk_tb(error.__traceback__) if frame.f_code is site[0])
    return any(0 <= line - span_of(site)[0] <= _LINES_UNDER_A_TEST for line in lines)


def _first_nan(op: Op) -> tuple[Value, Element] | None:
    for value in op.inputs:
        data = value.data if value.is_inexact else None
        if data is not None and (element := worst_element(data, comparable(data).isnan())) is not None:
            return value, element
    return None


def _runs_without_nan(op: Op) -> bool:
    def cleaned(_: str, value: Value) -> Tensor | None:
        data = value.data
        return None if data is None else data.nan_to_num(0.5) if value.is_inexact else data.clone()

    try:
        op.call.changed(Value, cleaned).invoke()
    except Exception:
        return False
    return True
