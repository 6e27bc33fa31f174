"""The script's own test of its loss. If it finds a non-finite value and gives up, that is a fault."""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

import numpy

from whynan.backend.structures import Slot, slots_in
from whynan.backend.tensors import as_float
from whynan.capture import calls
from whynan.capture.symptoms import FailedTest
from whynan.capture.tape import Entry, Tape
from whynan.source.finiteness_tests import Reaction, clause_at, when_leaving
from whynan.support.sites import Site
from whynan.watcher.state import Watcher

# For each test, the answer that says "not finite".
_TESTS = {"isnan": True, "isinf": True, "isposinf": True, "isneginf": True, "isfinite": False}
_SELF_COMPARISONS = {"ne": True, "eq": False}
_NEGATIONS = {"logical_not", "bitwise_not", "invert"}
# If one of these gives an answer, some element of an operand had that answer.
_PASSING_ON = {"any", "all", "or", "and", "logical_or", "logical_and", "sum", "cpu", "to", "detach", "squeeze", "bool"}
_ENTRIES_BACK = 8


class OwnTests:
    """Notices when the script reads a non-finite loss in order to test it."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        # The tape and the lines on it that read a non-finite value and were found to test no loss.
        self._dismissed: tuple[int, set[Site | None]] = -1, set()

    def note_reading(self, tape: Tape, number: int, result: Any, frame: FrameType) -> None:
        """`result` is what the script read in the tape's entry `number`."""
        slot, site = tape.entries[number][2][0], tape.entries[number][5]
        is_answer = type(result) is bool
        tested = _found_bad(tape, number, slot, result) if is_answer else slot if _is_bad_number(result) else None
        watcher = self._watcher
        if tested is None or not (len(watcher.optimizers) or watcher.counts.passes):
            return
        if self._dismissed[0] != watcher.tapes.turns:
            self._dismissed = watcher.tapes.turns, set()
        if site in self._dismissed[1]:
            return
        found = clause_at(frame)
        reaction = found[0].reaction if found else Reaction.MAY_GIVE_UP if is_answer else Reaction.GOES_ON
        if reaction is Reaction.GOES_ON or not _comes_from_training(tape, number, tested):
            self._dismissed[1].add(site)
            return
        tensor = next((known[0]() for known in tape.known.values() if known[1] == tested), None)
        is_scalar = tensor is not None and tensor.numel() == 1
        value = as_float(tensor) if tensor is not None and is_scalar else None if is_answer else float(result)
        if value is not None and math.isfinite(value):
            return
        alarm = watcher.alarm(
            FailedTest(slot=tested, value=value, entry=number),
            site=site,
            tentative=value is None,
            losses=[] if value is None else [(tested, value)],
            kept_alive=tape.modules(),
        )
        watcher.pending.note_failed_test(alarm, gives_up=reaction is Reaction.GIVES_UP)
        if found is not None:
            when_leaving(*found, lambda: watcher.pending.note_giving_up(alarm))


def _is_bad_number(result: Any) -> bool:
    is_number = type(result) is float or (
        type(result) is numpy.ndarray and not result.ndim and result.dtype.kind == "f"
    )
    return is_number and not math.isfinite(result)


def _found_bad(tape: Tape, before: int, slot: Slot, answer: bool) -> Slot | None:
    """The tensor that is not finite, if the boolean in `slot` comes from a test for that and `answer` says so."""
    recent = range(before - 1, max(before - _ENTRIES_BACK, 0) - 1, -1)
    number = next((number for number in recent if tape.results.get(number) == slot), None)
    if number is None or tape.entries[number][0] != calls.PURE:
        return None
    name = calls.name_of(tape.entries[number][1]).strip("_")
    operands = [value for value in tape.entries[number][2] if type(value) is Slot]
    if name in _TESTS or (name in _SELF_COMPARISONS and len(operands) == 2 and operands[0] == operands[1]):
        return operands[0] if operands and answer == (_TESTS | _SELF_COMPARISONS)[name] else None
    is_count_above_zero = name == "gt" and answer and len(operands) == 1
    if name in _PASSING_ON or name in _NEGATIONS or is_count_above_zero:
        found = (_found_bad(tape, number, operand, answer != (name in _NEGATIONS)) for operand in operands)
        return next((tested for tested in found if tested is not None), None)
    return None


def _comes_from_training(tape: Tape, before: int, slot: Slot) -> bool:
    """Whether it was computed from weights with gradients on, or from their gradients."""
    wanted: set[int] = {slot}
    for number in range(before - 1, -1, -1):
        if not wanted.isdisjoint(tape.results_of(number)):
            entry = Entry._make(tape.entries[number])
            operands = slots_in((entry.args, entry.kwargs))
            has_weight = any(tape.held[operand].live for operand in operands if operand in tape.held)
            if number in tape.training_calls or entry.kind == calls.GRADIENTS or (has_weight and entry.context.grad):
                return True
            wanted.update(operands)
    return False
