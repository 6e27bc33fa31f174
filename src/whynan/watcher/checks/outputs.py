"""With gradients off there is no update to judge. A fault is a non-finite value of the model's that spoils a result.

It does so when the script reads it out, or turns it into something that looks valid, such as a class or a mask.
"""

from __future__ import annotations

import dataclasses
import math
import sys
import time

import torch
from torch import Tensor

from whynan.backend.structures import Slot, tensors_in
from whynan.backend.tensors import (
    PendingScalar,
    has_nan,
    is_bad,
    is_host,
    is_plain_float,
    pending_scalar,
    read_scalars,
)
from whynan.capture import flows
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.symptoms import BadOutput, ConvertedOutput
from whynan.capture.tape import Tape
from whynan.source.finiteness_tests import Reaction, clause_at
from whynan.support.sites import Site, calling_site
from whynan.watcher.roots import Root
from whynan.watcher.state import Watcher

_FLAGS_PER_CALL = 8
_CONVERSIONS_JUDGED = 3
# Each alarm costs a replay. After the first from a line, they get this long and this share of the run's time.
_REPEAT_SECONDS, _REPEAT_SHARE = 5.0, 0.02


class Outputs:
    """Follows what models return without gradients, until the script makes a result of it."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        # An earlier tape that left a non-finite result behind.
        self._suspect: Alarm | None = None
        # The slots of the non-finite results that evaluation on earlier tapes has left behind.
        self._bad_results: set[int] = set()
        self._alarmed: set[Site | None] = set()
        self._began, self._spent_on_repeats = time.monotonic(), 0.0

    def note(self, entry: int, outputs: list[Tensor], root: Root | None = None) -> None:
        tape = self._watcher.tapes.current
        tape.evaluation_calls.append(entry)
        if root is not None and root.training_maxima and self._watcher.counts.step:
            # Read once. An output that held NaN in healthy training, as for land in a map of the sea, is meant to.
            root.training_maxima = [math.nan] * any(map(is_alarming, read_scalars([root.training_maxima])[0]))
            if root.training_maxima:
                tape.carries_gaps = True
                return
        if flags := maxima(outputs):
            tape.output_flags[entry] = flags
            if type(flags[0]) is float:
                # The verdict may come after the function that owns the model has returned.
                tape.kept_alive += tape.modules()

    @property
    def is_alert(self) -> bool:
        return bool(self._watcher.tapes.current.output_flags or self._bad_results)

    def are_finite(self) -> bool:
        """On a device this is a wait."""
        tape = self._watcher.tapes.current
        if tape.output_flags:
            self._settle(tape)
        return not self.is_alert

    def pending_flags(self) -> list[PendingScalar]:
        """For a caller that is about to wait for the device anyway."""
        return [flag for flags in self._watcher.tapes.current.output_flags.values() for flag in flags]

    def _settle(self, tape: Tape) -> None:
        if tape.output_flags:
            entries = list(tape.output_flags)
            values = read_scalars([tape.output_flags[entry] for entry in entries])
            pairs = zip(entries, values, strict=True)
            tape.output_flags = {entry: [math.nan] for entry, flags in pairs if any(map(is_alarming, flags))}

    def judge_readout(self, tensor: Tensor, slot: Slot, result: object) -> None:
        """`result` is what the script got."""
        watcher, tape = self._watcher, self._watcher.tapes.current
        if tensor.requires_grad or not (self.is_alert or self._may_have_evaluated()):
            return
        if not tensor.is_floating_point() or not self._shows_bad_value(tensor, result):
            self.judge_conversions()
            return
        self._settle(tape)
        is_number = tensor.numel() == 1
        found = clause_at(sys._getframe(1)) if is_number else None
        is_tested = found is not None and found[0].reaction is not Reaction.GIVES_UP
        symptom = BadOutput(slot=slot, is_number=is_number, is_tested=is_tested)
        if self._suspect is not None and slot in self._from_earlier(tape).reached:
            earlier = self._suspect.symptom
            symptom = dataclasses.replace(symptom, slot=earlier.slot, is_seen=earlier.stands_without_replay())
            self._raise(dataclasses.replace(self._suspect, symptom=symptom, site=calling_site()))
        elif slot in flows.of(tape, calls=tape.output_flags).reached:
            self._raise(watcher.alarm(dataclasses.replace(symptom, is_seen=has_nan(tensor)), tentative=True))
        elif slot in self._from_any_evaluation():
            self._raise(watcher.alarm(symptom, tentative=True))
        else:
            self.judge_conversions()

    def _may_have_evaluated(self) -> bool:
        watcher = self._watcher
        return any(
            tape.evaluation_calls or tape.untaped_calls for tape in (watcher.tapes.current, *watcher.tapes.earlier[-1:])
        )

    def _shows_bad_value(self, tensor: Tensor, result: object) -> bool:
        """Without a further wait for the device, unless an output is known to be bad."""
        if type(result) is float:
            return not math.isfinite(result)
        if type(result) is str:
            return "nan" in result or "inf" in result
        if type(result) in (bool, int) or not is_plain_float(tensor):
            return False
        return (is_host(tensor) or not self.are_finite()) and is_bad(tensor)

    def judge_conversions(self) -> None:
        """A comparison, an `argmax` or a cast to integers leaves no trace of the value, so the tape has to tell."""
        watcher, tape = self._watcher, self._watcher.tapes.current
        self._settle(tape)
        flagged = [entry for entry in tape.output_flags if entry >= tape.conversions_judged]
        if not flagged or not (conversions := flows.of(tape, calls=flagged).conversions):
            return
        outputs = {slot for entry in flagged for slot in tape.results_of(entry)}
        tape.conversions_judged = len(tape.entries)
        first_by_line: dict[Site | None, flows.Conversion] = {}
        for conversion in conversions:
            first_by_line.setdefault(conversion.site, conversion)
        for site, conversion in list(first_by_line.items())[:_CONVERSIONS_JUDGED]:
            symptom = ConvertedOutput(
                slot=conversion.operand, by=conversion.name, is_seen=conversion.operand in outputs
            )
            if self._raise(watcher.alarm(symptom, site=site, tentative=True)) is not Answer.HARMLESS:
                return

    def before_turn(self) -> None:
        """Keep a tape that leaves a non-finite result behind, since a running total may be read long after."""
        watcher, tape = self._watcher, self._watcher.tapes.current
        if not (tape.evaluation_calls or self._bad_results):
            return
        self.judge_conversions()
        survivors = tape.survivors().items()
        # A loss on a finite output is one number, and those are cheap to look at.
        suspects = [(s, t) for s, t in survivors if is_plain_float(t) and (self.is_alert or t.dim() == 0)]
        extremes = read_scalars([[pending_scalar(tensor.detach().max())] for _, tensor in suspects])
        bad = {slot for (slot, _), (largest,) in zip(suspects, extremes, strict=True) if is_alarming(largest)}
        if not bad:
            return
        earlier = self._from_earlier(tape).reached & bad
        seen = flows.of(tape, calls=tape.output_flags).reached & bad
        own = seen or flows.of(tape, calls=tape.evaluation_calls).reached & bad
        if own and not earlier and not self._still_reached():
            slot, self._bad_results = Slot(max(own)), set()
            symptom = BadOutput(slot=slot, is_seen=bool(seen) and has_nan(dict(suspects)[slot]))
            self._suspect = watcher.alarm(symptom, tentative=True, kept_alive=tape.modules())
        self._bad_results |= earlier | own

    def _still_reached(self) -> bool:
        watcher = self._watcher
        return any(known[1] in self._bad_results and known[0]() is not None for known in watcher.tapes.older.values())

    def _from_earlier(self, tape: Tape) -> flows.Flow:
        return flows.of(tape, slots=[slot for slot, held in tape.held.items() if held.origin in self._bad_results])

    def _from_any_evaluation(self) -> set[int]:
        """The slots that follow from any model's output, finite or not."""
        watcher, reached = self._watcher, set[int]()
        for tape in watcher.tapes.all():
            # The result of a call that was not taped comes from nowhere.
            held = [
                slot
                for slot, held in tape.held.items()
                if held.origin in reached or (tape.untaped_calls and held.origin is None and held.source is None)
            ]
            reached |= flows.of(tape, calls=tape.evaluation_calls, slots=held).reached
        return reached

    def _raise(self, alarm: Alarm) -> Answer:
        watcher, started = self._watcher, time.monotonic()
        self._suspect, self._bad_results = None, set()
        if not alarm.symptom.is_converted:
            watcher.tapes.current.output_flags = {}
        is_repeat = alarm.site in self._alarmed
        if is_repeat and self._spent_on_repeats > _REPEAT_SECONDS + _REPEAT_SHARE * (started - self._began):
            return Answer.GO_ON
        self._alarmed.add(alarm.site)
        known_faults = watcher.distinct_faults
        answer = watcher.respond(alarm)
        if is_repeat and watcher.distinct_faults == known_faults:
            self._spent_on_repeats += time.monotonic() - started
        if answer is not Answer.HARMLESS:
            watcher.tapes.current.output_flags = {}
        return answer


def is_alarming(maximum: float) -> bool:
    """-inf is how an output marks what is ruled out."""
    return not maximum < math.inf


def maxima(outputs: list[Tensor]) -> list[PendingScalar]:
    """Those that are or may be alarming. A maximum is NaN exactly when an element is, and needs no device sync."""
    found = [pending_scalar(output.detach().max()) for output in outputs[:_FLAGS_PER_CALL] if is_plain_float(output)]
    return [maximum for maximum in found if type(maximum) is not float or is_alarming(maximum)]


def may_be_alarming(result: object) -> bool:
    """Whether a module's result may hold NaN or +inf. On a device this is a wait."""
    if type(result) is Tensor and result.dtype is torch.float32 and result.is_cpu and not result.is_nested:
        return not result.sum().item() < math.inf
    return any(map(is_alarming, read_scalars([maxima(tensors_in(result))])[0]))
