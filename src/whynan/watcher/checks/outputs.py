"""With gradients off there is no update to judge. A fault is a NaN from a module that the script reads out."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from whynan.backend.structures import Slot, slots_in, tensors_in
from whynan.backend.tensors import PendingScalar, has_nan, has_storage, is_plain_float, pending_scalar, read_scalars
from whynan.capture.alarms import Alarm
from whynan.capture.calls import targets_of
from whynan.capture.symptoms import BadOutput
from whynan.capture.tape import Entry, Tape
from whynan.watcher.roots import Root
from whynan.watcher.state import Watcher

_FLAGS_PER_CALL = 8
_FEW_ELEMENTS = 2048


class Outputs:
    """Tracks NaN outputs of modules until the script reads one out."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        # An earlier tape on which a module returned NaN.
        self._suspect: Alarm | None = None

    def note(self, entry: int, outputs: list[Tensor], root: Root | None = None) -> None:
        if root is not None and root.training_maxima and self._watcher.step:
            # Read once. An output that held NaN in healthy training, as for land in a map of the sea, is meant to.
            root.training_maxima = [math.nan] * any(map(math.isnan, read_scalars([root.training_maxima])[0]))
            if root.training_maxima:
                return
        if flags := maxima(outputs):
            self._watcher.tape.output_flags[entry] = flags

    @property
    def is_alert(self) -> bool:
        return bool(self._watcher.tape.output_flags or self._watcher.nan_reached)

    def are_finite(self) -> bool:
        """On a device this is a wait."""
        if self._watcher.tape.output_flags:
            self._settle(self._watcher.tape)
        return not self.is_alert

    def _settle(self, tape: Tape) -> None:
        entries = list(tape.output_flags)
        values = read_scalars([tape.output_flags[entry] for entry in entries])
        tape.output_flags = {
            entry: [math.nan] for entry, flags in zip(entries, values, strict=True) if any(map(math.isnan, flags))
        }

    def judge_readout(self, tensor: Tensor, slot: Slot) -> None:
        tape = self._watcher.tape
        if tensor.requires_grad or not tensor.is_floating_point():
            return
        self._settle(tape)
        if not self.is_alert or not has_nan(tensor):
            return
        from_here, from_earlier = self._spread(tape, own=True), self._spread(tape, own=False)
        if slot in from_earlier and self._suspect is not None:
            alarm = dataclasses.replace(self._suspect, site=self._watcher.alarm(BadOutput()).site)
        elif slot in from_here:
            alarm = self._watcher.alarm(BadOutput(slot=slot), tentative=True)
        else:
            return
        self._suspect, self._watcher.nan_reached, tape.output_flags = None, set(), {}
        self._watcher.respond(alarm)

    def before_turn(self) -> None:
        """Keep a tape on which a module returned NaN, since a running total may be read long after."""
        tape = self._watcher.tape
        self._settle(tape)
        if not self.is_alert:
            return
        alive = {known[1] for known in tape.known.values() if _is_live_nan(known[0]())}
        earlier, own = self._spread(tape, own=False) & alive, self._spread(tape, own=True) & alive
        if own and not earlier and not self._still_reached():
            symptom, self._watcher.nan_reached = BadOutput(slot=Slot(max(own))), set()
            self._suspect = self._watcher.alarm(symptom, tentative=True, kept_alive=tape.modules())
        self._watcher.nan_reached |= earlier | own

    def _still_reached(self) -> bool:
        return any(
            known[1] in self._watcher.nan_reached and known[0]() is not None for known in self._watcher.older.values()
        )

    def _spread(self, tape: Tape, own: bool) -> set[int]:
        """The slots that follow from this tape's NaN outputs, or from the earlier tape's, and from no training."""
        reached: set[int] = (
            set() if own else {slot for slot, held in tape.held.items() if held.origin in self._watcher.nan_reached}
        )
        trained: set[int] = set()
        for number, entry in enumerate(map(Entry._make, tape.entries)):
            inputs = set(slots_in((entry.args, entry.kwargs)))
            changed = {*tape.results_of(number), *slots_in(targets_of(*entry[:3], entry.kwargs or {}))}
            if inputs & reached or (own and number in tape.output_flags):
                reached |= changed
            if inputs & trained or number in tape.training_calls:
                trained |= changed
        return reached - trained


def maxima(outputs: list[Tensor]) -> list[PendingScalar]:
    """Those that are or may be NaN. A maximum is NaN exactly when an element is, and needs no device sync."""
    found = [pending_scalar(output.detach().max()) for output in outputs[:_FLAGS_PER_CALL] if is_plain_float(output)]
    return [maximum for maximum in found if type(maximum) is not float or math.isnan(maximum)]


def may_hold_nan(result: object) -> bool:
    """Whether a module's result may: a sum of infinities is NaN too. On a device this is a wait."""
    if type(result) is Tensor and result.dtype is torch.float32 and result.is_cpu and not result.is_nested:
        # Only NaN differs from itself. That test makes no tensor, but is slower for each element.
        return not result.equal(result) if result.numel() < _FEW_ELEMENTS else math.isnan(result.sum().item())
    return any(map(math.isnan, read_scalars([maxima(tensors_in(result))])[0]))


def _is_live_nan(tensor: Tensor | None) -> bool:
    return tensor is not None and has_storage(tensor) and bool(torch.is_floating_point(tensor) and tensor.isnan().any())
