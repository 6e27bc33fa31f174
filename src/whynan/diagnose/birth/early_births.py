"""Find the birth of a value that was already bad when the step began, from the tape that was kept for it."""

from __future__ import annotations

import math
from dataclasses import replace

from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.symptoms import LeftBehind
from whynan.replay.reproducer import Reproducer
from whynan.trace import slicing
from whynan.trace.elements import number_at
from whynan.trace.graph import Element, Trace, Value
from whynan.trace.slicing import Chain


def follow(capture: Capture, leaf: Value, element: Element) -> tuple[Trace, Chain] | None:
    """None unless that tape, run again, computes a bad value at the very same address."""
    storage = leaf.memory.storage()
    early = None if storage is None else capture.early_values.get(storage)
    if early is None:
        return None
    alarm = Alarm(LeftBehind(slot=early.slot), early.tape.step, [early.tape], early.tape)
    reproduction = Reproducer(replace(capture, alarm=alarm)).run()
    if reproduction.symptom is None:
        return None
    value = reproduction.symptom[0]
    same = value.view.element_at(leaf.view.address(element))
    if same is None or math.isfinite(number_at(value, same)):
        return None
    chain = slicing.follow(reproduction.trace, value, same)
    return (reproduction.trace, chain) if chain.end == "computed" else None
