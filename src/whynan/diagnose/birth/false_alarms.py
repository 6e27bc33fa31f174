"""When a tentative alarm turns out to be no fault."""

from __future__ import annotations

import math

from whynan.backend import optimizers
from whynan.capture.capture import Capture
from whynan.capture.symptoms import BadOutput, BadParameter, SavedCopy, SavedFromSetUp
from whynan.diagnose.birth import births, spoiled_results
from whynan.trace.graph import Trace, batch_part
from whynan.trace.slicing import Chain

_WITHOUT_ARITHMETIC = {
    "copy", "to_copy", "clone", "cat", "stack", "index", "index_put", "index_select", "repeat", "constant_pad_nd",
}  # fmt: skip


def is_harmless(capture: Capture, trace: Trace, chain: Chain) -> bool:
    alarm, symptom = capture.alarm, capture.alarm.symptom
    if symptom.is_row_of_skips or (symptom.is_crash and math.isnan(chain.number)):
        return False
    if alarm.is_after_update and optimizers.non_finite_rate(alarm.optimizer) is not None:
        return False  # An infinite learning rate reaches the operator as a literal, but nobody means it.
    if isinstance(symptom, SavedFromSetUp) and chain.end != "computed":
        return chain.leaf is None or births.blame_earlier_making(capture, *chain.leaf) is None
    is_untaped_write = isinstance(symptom, BadParameter) and (not chain.links or isinstance(symptom, SavedCopy))
    if is_untaped_write and chain.end == "leaf":
        return not symptom.stands_without_replay()
    if isinstance(symptom, BadOutput) and not spoiled_results.is_fault(capture, symptom, trace, chain):
        return True
    return _is_meant(chain)


def _is_meant(chain: Chain) -> bool:
    """Whether the value was put there on purpose, and no arithmetic has gone wrong on it."""
    if chain.end == "empty":
        return all(link.point.op.name in _WITHOUT_ARITHMETIC for link in chain.links[:-1])
    if chain.nan_maker is not None:
        return False
    if chain.end == "literal":
        return math.isinf(chain.number) or all(link.point.op.name in _WITHOUT_ARITHMETIC for link in chain.links[:-1])
    if chain.end != "leaf" or chain.leaf is None:
        return False
    if chain.links and chain.links[-1].point.op.name == "lift_fresh" and chain.leaf[0].numel == 1:
        return all(link.point.op.name in (*_WITHOUT_ARITHMETIC, "fill") for link in chain.links[:-1])
    return math.isinf(chain.number) and batch_part(chain.leaf[0]) is None
