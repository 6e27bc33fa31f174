"""Whether a non-finite result of evaluation is the model's doing, or one that a metric or a gap in the data gave."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, ModuleType

from whynan.capture.capture import Capture
from whynan.capture.symptoms import BadOutput
from whynan.diagnose.birth import explaining
from whynan.diagnose.upstream import leaf_tensors
from whynan.source.finiteness_tests import calls_outside_tests
from whynan.support.sites import IS_LIBRARY_FILE, IS_USER_FILE
from whynan.trace.graph import Op, Trace, Value, batch_part
from whynan.trace.slicing import Chain

# In metric code these fail on counts: an absent class, an empty selection, a single element, an error of exactly 0.
_FAILING_ON_COUNTS = ("div", "reciprocal", "mean", "var", "std", "var_mean", "std_mean", "median", "log10", "log2")
_CAUSES_OF_COUNTS = ("zero-division", "empty-reduction")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign", "sgn")
_GAP_TESTS = ("isnan", "isfinite", "isna", "notna", "isnull", "notnull")
_GAP_HANDLERS = ("dropna", "fillna", "masked_invalid", "fix_invalid")


def is_fault(capture: Capture, symptom: BadOutput, trace: Trace, chain: Chain) -> bool:
    is_gap = math.isnan(chain.number) and _is_data(capture, chain)
    if chain.end != "computed" and capture.alarm.tape.carries_gaps:
        return False
    if is_gap and (symptom.is_tested or _leaves_gaps_out(symptom)):
        return False
    birth = chain.links[-1] if chain.end == "computed" else chain.nan_maker
    cause = explaining.explain_birth(birth.point)[0].cause if birth is not None and chain.end == "computed" else None
    if _leaves_a_model(trace, chain):
        return not (cause in _CAUSES_OF_COUNTS and _is_score_of_nothing(symptom, trace, chain))
    if symptom.is_tested or not chain.links:
        return False
    if is_gap:
        return symptom.is_number  # A missing target has reached a score.
    if birth is None or (cause != "overflow" and _is_expected(symptom, chain)):
        return False
    op = birth.point.op
    if not capture.loss_lines.isdisjoint(op.where.stack[:1]):
        return True
    return chain.end == "computed" and op.name not in _FAILING_ON_COUNTS and _follows_from_a_model(capture, trace, op)


def _is_score_of_nothing(symptom: BadOutput, trace: Trace, chain: Chain) -> bool:
    """A model may return a metric beside its outputs, or the loss of a batch that has no labels."""
    if not any(_is_given(trace, value) for value in _real_sources(trace, chain.links[0].point.op)):
        return True  # Every real number in it was made of counts.
    is_single_number = chain.links[-1].point.value.numel == 1 and all(link.seen.numel == 1 for link in chain.links[1:])
    return is_single_number and (_leaves_gaps_out(symptom) or _library_leaves_gaps_out())


def _is_given(trace: Trace, value: Value) -> bool:
    """As a weight, an input or a random draw is."""
    return value.memory.is_leaf or any(not writer.inputs for writer, _ in trace.writers_of(value))


def _is_expected(symptom: BadOutput, chain: Chain) -> bool:
    """A map of errors is infinite where the target is 0, and the script picks from it what it wants."""
    is_infinity_in_array = not symptom.is_number and math.isinf(chain.links[0].number)
    return is_infinity_in_array or _leaves_gaps_out(symptom)


def _is_data(capture: Capture, chain: Chain) -> bool:
    if chain.end == "literal":
        return chain.links[-1].point.op.where.module is None  # The script marks a gap itself.
    return chain.end == "leaf" and chain.leaf is not None and leaf_tensors.owner_of(capture, chain.leaf[0]) is None


def _leaves_a_model(trace: Trace, chain: Chain) -> bool:
    """Whether the value was in a model's output."""
    return any(
        (chain.leaf is not None and chain.leaf[0].memory is output.memory)
        or any(link.seen.memory is output.memory and link.point.op.index < output.time for link in chain.links)
        for output in trace.model_outputs
    )


def _follows_from_a_model(capture: Capture, trace: Trace, op: Op) -> bool:
    outputs = {id(output.memory) for output in trace.model_outputs}
    sources = _real_sources(trace, op)
    return any(id(value.memory) in outputs or _may_be_an_earlier_output(capture, value) for value in sources)


def _real_sources(trace: Trace, op: Op) -> Iterator[Value]:
    """All that reaches `op` by way of real numbers only, and not of classes, masks or counts."""
    waiting, seen = list(op.inputs), set[int]()
    while waiting:
        if not (value := waiting.pop()).is_inexact or not value.numel:
            continue
        yield value
        for writer, _ in trace.writers_of(value):
            if writer.index not in seen and writer.name not in _ROUNDINGS:
                seen.add(writer.index)
                waiting += writer.inputs


def _may_be_an_earlier_output(capture: Capture, value: Value) -> bool:
    if value.memory.held is None or batch_part(value) is not None:
        return False
    held = value.memory.held[0]
    return not held.live and (held.origin is not None or (bool(capture.untaped) and held.source is None))


def _leaves_gaps_out(symptom: BadOutput) -> bool:
    """What becomes of an array is out of torch's sight, so the source has to say whether the script expects gaps."""
    for file in _files_at_work():
        for name in calls_outside_tests(file):
            is_reducer = (name.startswith("nan") and name != "nan_to_num") or name in _GAP_HANDLERS
            if is_reducer or (not symptom.is_number and name in (*_GAP_TESTS, "nan_to_num")):
                return True
    return False


def _library_leaves_gaps_out() -> bool:
    """As Transformers' Trainer does with the losses of its evaluation."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    codes = (frame.f_code for frame in frames if IS_LIBRARY_FILE[frame.f_code.co_filename])
    return any(name in ("isfinite", "nanmean") for code in codes for name in code.co_names)


def _files_at_work() -> set[str]:
    """The user's files that led here from the script's top level, and those that they import from."""
    files = set()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if IS_USER_FILE[frame.f_code.co_filename]:
            files.add(frame.f_code.co_filename)
            for value in list(frame.f_globals.values()):
                if issubclass(type(value), FunctionType | type):
                    value = sys.modules.get(value.__module__)
                files.add(vars(value).get("__file__") or "" if type(value) is ModuleType else "")
            if frame.f_code.co_name == "<module>":
                break
    return {file for file in files if file and IS_USER_FILE[file] and not file.endswith(".so")}
