"""Compute a tensor again that existed before the step, so that the search can go on into its making.

It was made on a tape that is still there, or by code that keeps it in a cache. Either way the second making counts
only if it gives the very number that the step read.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from whynan.backend.structures import Slot
from whynan.backend.tensors import same_bits, storage_of
from whynan.capture import kept_tapes
from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.kept_tapes import Maker
from whynan.capture.symptoms import LeftBehind
from whynan.diagnose.upstream import leaf_tensors
from whynan.replay import caches
from whynan.replay.reproducer import Reproducer
from whynan.replay.sandbox import modules_on
from whynan.trace.elements import number_at, to_number
from whynan.trace.graph import Element, Trace, Value

_SECONDS, _MOST_TAPES = 10.0, 4


class Remade(NamedTuple):
    """The same element, in a trace that computed it."""

    trace: Trace
    value: Value
    element: Element
    is_cached: bool = False


def of(capture: Capture, leaf: Value, element: Element) -> Remade | None:
    if leaf.memory.storage() is None or not leaf.memory.is_leaf or leaf.data is None:
        return None
    makers, deadline = list(dict.fromkeys(_makers_of(capture, leaf))), time.monotonic() + _SECONDS
    with contextlib.suppress(TimeoutError):
        for maker in makers[:_MOST_TAPES]:
            if (remade := _on_tape(capture, maker, leaf, element, deadline)) is not None:
                return remade
        if not makers and leaf.memory.held is None:
            return _behind_cache(capture, leaf, element, deadline)
    return None


def _makers_of(capture: Capture, leaf: Value) -> Iterator[Maker]:
    storage, owned = leaf.memory.storage(), leaf_tensors.owner_of(capture, leaf)
    yield from capture.kept_tapes.makers_of(storage)
    slots: list[int | None] = []
    # What a call of the step was handed, the step's own replay has computed if it could.
    if leaf.memory.held is None:
        slots += (slot for slot, tensor in kept_tapes.left_behind(capture.alarm.tape) if storage_of(tensor) is storage)
        slots += (slot for alive, slot, _ in capture.known_tensors.values() if storage_of(alive()) is storage)
    if owned is not None and (notes := capture.provenance.modules.get(owned.module)) is not None:
        slots.append(notes.slots.get(owned.attribute))
    for slot in slots:
        tapes = (*capture.alarm.tapes, *capture.kept_tapes.of_set_up)
        owners = [tape for tape in tapes if slot is not None and tape.first_slot <= slot < tape.next_slot]
        if owners and slot is not None and slot not in owners[0].held:
            yield Maker(owners[0], Slot(slot))


def _on_tape(capture: Capture, maker: Maker, leaf: Value, element: Element, deadline: float) -> Remade | None:
    tape = kept_tapes.without_state(maker.tape)
    alone = replace(capture, alarm=Alarm(LeftBehind(slot=maker.slot), tape.step, [tape], tape))
    if not capture.optimizers and not (tape.step or tape.passes_before or tape.calls_before):
        # No optimizer was built to mark the end of set-up.
        first_call = min((*tape.training_calls, *tape.evaluation_calls), default=len(tape.entries))
        alone = replace(alone, setup_ends=(tape.first_slot, first_call))
    reproduction = Reproducer(alone, deadline=deadline).run()
    if (value := reproduction.shown) is None or value.data is None or reproduction.errors:
        return None
    # A cast of the module may have changed the width of the elements since.
    same = value.view.element_at(leaf.view.address(element) // leaf.dtype.itemsize * value.dtype.itemsize)
    if same is None or reproduction.trace.writer_of(value, same) is None:
        return None
    again, number = number_at(value, same), number_at(leaf, element)
    is_same = math.isfinite(again) and to_number(value.data[same].to(leaf.dtype)) == number
    are_both_bad = not (math.isfinite(again) or math.isfinite(number))
    return Remade(reproduction.trace, value, same) if is_same or are_both_bad else None


def _behind_cache(capture: Capture, leaf: Value, element: Element, deadline: float) -> Remade | None:
    """With the cache empty, an operator reads a fresh tensor that is the same in every bit."""
    members = {id(member): member for root in modules_on(capture.alarm.tapes) for member in root.modules()}
    holders = caches.holding(leaf.memory.storage(), list(members.values()))
    if not holders or capture.alarm.is_sharded or leaf_tensors.parameter_of(capture, leaf) is not None:
        return None
    trace = Reproducer(capture, caches.WithoutCaches(holders), deadline=deadline).run().trace
    fresh = (value for op in trace.ops for value in op.inputs if not value.memory.is_leaf)
    for value in fresh:
        is_alike = value.view.geometry == leaf.view.geometry and value.memory.nbytes == leaf.memory.nbytes
        if is_alike and value.data is not None and leaf.data is not None and same_bits(value.data, leaf.data):
            return Remade(trace, value, element, is_cached=True)
    return None
