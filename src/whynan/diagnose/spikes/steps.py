"""The steps that a spike's experiments run: its own up to the gradients, and the one before on today's weights."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from whynan.backend.structures import Slot, slots_in
from whynan.backend.tensors import storage_of
from whynan.capture import calls
from whynan.capture.capture import Capture
from whynan.capture.spikes import PastStep
from whynan.capture.tape import Entry, Tape
from whynan.replay.sandbox import modules_on


def before_clipping(capture: Capture) -> Capture:
    alarm = capture.alarm
    tape = _up_to_gradients(alarm.tape)
    tapes = [tape if each is alarm.tape else each for each in alarm.tapes]
    return replace(capture, alarm=replace(alarm, tape=tape, tapes=tapes))


def on_present_weights(capture: Capture, past: PastStep) -> Capture:
    """A replay undoes and repeats the writes on its tapes. Here the weights have to stay as they are."""
    originals = sorted({*past.tapes, *capture.alarm.tapes}, key=lambda tape: (tape.first_slot, tape.step))
    weights: list[Tensor | None] = [weight for module in modules_on(originals) for weight in module.parameters()]
    weights += [held.fetch() for tape in originals for held in tape.held.values() if held.live]
    storages = set(map(storage_of, weights))
    tapes = {tape: _up_to_gradients(tape) if tape is past.tapes[-1] else copy.copy(tape) for tape in originals}
    for tape in tapes.values():
        tape.overwritten = [pair for pair in tape.overwritten if storage_of(pair[0]) not in storages]
        tape.rebound, tape.entries = [], _without_writes_to_weights(tape)
    alarm = replace(capture.alarm, tapes=[*tapes.values()], tape=tapes[past.tapes[-1]], losses=past.losses)
    return replace(capture, alarm=alarm)


def _without_writes_to_weights(tape: Tape) -> list[tuple[Any, ...]]:
    """The first step's tape also has the model's initialisation."""
    weights, entries = {slot for slot, held in tape.held.items() if held.live}, list(tape.entries)
    for number, entry in enumerate(map(Entry._make, tape.entries)):
        first = slots_in(entry.args)[:1]
        targets = slots_in(calls.targets_of(entry.kind, entry.function, entry.args, entry.kwargs or {}))
        if not weights.isdisjoint(first if entry.kind == calls.SETTER else targets):
            entries[number] = entry._replace(kind=calls.SKIPPED)
        elif entry.kind == calls.PURE and not weights.isdisjoint(first) and calls.may_return_view(entry.function):
            weights.update(map(Slot, tape.results_of(number)))
    return entries


def _up_to_gradients(tape: Tape) -> Tape:
    passes = [number for number, entry in enumerate(tape.entries) if entry[0] == calls.BACKWARD]
    shorter = copy.copy(tape)
    shorter.entries = tape.entries[: passes[-1] + 1 if passes else None]
    return shorter
