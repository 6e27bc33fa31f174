"""Choose which entries of which tapes a replay has to run."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from whynan.backend.structures import Slot, slots_in
from whynan.backend.tensors import is_bad
from whynan.capture import calls
from whynan.capture.alarms import Alarm
from whynan.capture.tape import Entry, Tape

_GRADIENT_KINDS = (calls.BACKWARD, calls.GRADIENTS, calls.UNSCALE)
_EFFECT_KINDS = (*_GRADIENT_KINDS, calls.MODULE, calls.CALL, calls.SET_ATTRIBUTE, calls.SETTER, calls.HOOK)


@dataclass
class Segment:
    """The part of one tape that will be run."""

    tape: Tape
    entries: list[tuple[int, Entry]]
    # Slots to keep to the end, and for the others the last entry that reads them.
    keep: set[int]
    last_use: dict[int, list[int]] = field(default_factory=dict)


def plan(alarm: Alarm, keep: Iterable[Slot], until: Slot | None) -> list[Segment]:
    """The failing tape up to the entry that made `until`, after as much of earlier tapes as feeds it."""
    tapes, tape = alarm.tapes, alarm.tape
    end = None if until is None else _entry_that_consumes(tape, until)
    if alarm.symptom.test_entry is not None:
        end = alarm.symptom.test_entry
    with_effects = alarm.symptom.needs_effects
    segments = [_segment(tape, set(keep), end, with_effects, everything=alarm.symptom.is_crash)]
    wanted = _origins(segments[0])
    for earlier in reversed(tapes[: tapes.index(tape)]):
        here = {slot: urgent for slot, urgent in wanted.items() if earlier.first_slot <= slot < earlier.next_slot}
        segment = _segment(earlier, set(here), None, with_effects=False)
        if any(entry.kind == calls.MODULE for _, entry in segment.entries):
            # A forward pass is only worth repeating for a value that is bad, or whose graph is needed.
            segment = _segment(earlier, {slot for slot, urgent in here.items() if urgent}, None, with_effects=False)
        if segment.keep:
            segments.insert(0, segment)
            wanted |= _origins(segment)
    return segments


def _entry_that_consumes(tape: Tape, slot: Slot) -> int | None:
    """The backward pass that was given `slot`, or else the end: a later write may still change it."""
    for number, entry in enumerate(map(Entry._make, tape.entries)):
        if entry.kind in (calls.BACKWARD, calls.SCALE) and slot in slots_in(entry.args[:1]):
            return number
    return None


def _segment(tape: Tape, keep: set[int], end: int | None, with_effects: bool, everything: bool = False) -> Segment:
    entries = list(enumerate(map(Entry._make, tape.entries[:end])))
    reads = {number: slots_in((entry.args, entry.kwargs)) for number, entry in entries}
    sources = _sources(tape, entries, reads)
    needed = keep | {source for slot in keep for source in sources.get(slot, ())}
    chosen = []
    for number, entry in reversed(entries):
        if entry.kind == calls.SKIPPED or (
            entry.kind in _GRADIENT_KINDS and not with_effects and number not in tape.results
        ):
            continue
        targets = slots_in(calls.targets_of(entry.kind, entry.function, entry.args, entry.kwargs or {}))
        targets += reads[number][:1] if entry.kind == calls.SETTER else []
        aliases = {source for target in targets for source in sources.get(target, (target,))}
        has_effect = with_effects and (everything or entry.kind in _EFFECT_KINDS or not aliases.isdisjoint(tape.held))
        if has_effect or not needed.isdisjoint((*aliases, *tape.results_of(number))):
            chosen.append((number, entry))
            needed.update(reads[number])
            needed.update(source for slot in reads[number] for source in sources.get(slot, ()))
    segment = Segment(tape, chosen[::-1], keep)
    last = {slot: number for number, _ in segment.entries for slot in (*tape.results_of(number), *reads[number])}
    for slot, number in last.items():
        if slot not in keep:
            segment.last_use.setdefault(number, []).append(slot)
    return segment


def _sources(tape: Tape, entries: list[tuple[int, Entry]], reads: dict[int, list[Slot]]) -> dict[int, tuple[int, int]]:
    """For each result that may be a view: itself, and the tensor at the bottom of its chain of views."""
    sources: dict[int, tuple[int, int]] = {}
    for number, entry in entries:
        if entry.kind == calls.PURE and reads[number] and calls.may_return_view(entry.function):
            base = reads[number][0]
            for slot in tape.results_of(number):
                sources[slot] = slot, sources.get(base, (base, base))[1]
    return sources


def _origins(segment: Segment) -> dict[int, bool]:
    """The slots of earlier tapes that this segment holds, and whether each is bad or came with a graph."""
    used = {slot for _, entry in segment.entries for slot in slots_in((entry.args, entry.kwargs))} | segment.keep
    origins = {}
    for slot, held in segment.tape.held.items():
        tensor = held.fetch()
        if slot in used and held.origin is not None and not held.live and tensor is not None:
            origins[int(held.origin)] = held.node is not None or is_bad(tensor)
    return origins


def escapes(segments: list[Segment]) -> dict[tuple[int, int], list[tuple[Slot, int]]]:
    """For each call, by tape and number: the held tensors that its graph made, and how far into the call."""
    starts = sorted(
        (entry.first_node, id(segment.tape), number)
        for segment in segments
        for number, entry in segment.entries
        if entry.kind in (calls.MODULE, calls.CALL)
    )
    found: dict[tuple[int, int], list[tuple[Slot, int]]] = {}
    for slot, held in ((slot, held) for segment in segments for slot, held in segment.tape.held.items()):
        if held.node is not None and held.origin is None:
            position = bisect.bisect_right(starts, (held.node[0], float("inf"))) - 1
            if position >= 0:
                found.setdefault(starts[position][1:], []).append((slot, held.node[0] - starts[position][0]))
    return found
