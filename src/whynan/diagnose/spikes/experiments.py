"""Run a step again as far as its gradients: the spike's own, the one before it, or one with samples replaced."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from whynan.backend.structures import Slot, slots_in
from whynan.backend.tensors import as_float, has_storage, read_scalars, squared_norms, storage_of
from whynan.capture import calls
from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures, PastStep
from whynan.capture.tape import Entry, Held, Tape
from whynan.replay.replayer import Replayer
from whynan.replay.sandbox import modules_on
from whynan.replay.undo_mode import NeedsOtherRanks, UndoMode
from whynan.replay.variation import Variation
from whynan.trace.axes import MicroBatch


class Measurement(NamedTuple):
    """What one such run gave."""

    figures: Figures
    # Each parameter with the squared norm of its gradient.
    squared_norms: list[tuple[Tensor, float]]


class Replacing(Variation):
    """Puts another sample of the batch in the place of some. Unlike a cut, this keeps shapes and random draws."""

    changes_values = True

    def __init__(self, batch: MicroBatch, positions: Sequence[int], stand_in: int) -> None:
        super().__init__()
        self._batch, self._rows = batch, [stand_in if row in positions else row for row in range(batch.size)]

    def held(self, tensor: Tensor, held: Held) -> Tensor:
        seed = self._batch.seed
        is_other_batch = seed.from_loader and getattr(held.source, "fetch", None) is not seed.group
        return tensor if is_other_batch else self.replaced(tensor)

    def result(self, tensor: Tensor, args: Any) -> Tensor:
        return self.operand(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        """Without a loader, any tensor may be part of the batch, and the script may write to a row at any time."""
        return tensor if self._batch.seed.from_loader else self.replaced(tensor)

    def replaced(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad or not has_storage(tensor) or tensor.shape[:1] != (self._batch.size,):
            return tensor
        # What was computed from replaced rows needs no change, and may be a view that the step writes through.
        replaced = tensor[self._rows]
        return tensor if replaced.equal(tensor) else replaced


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


def measure(capture: Capture, variation: Variation | None = None, deadline: float = math.inf) -> Measurement | None:
    """None if the step cannot be run to its end."""
    undo_mode = UndoMode()
    undo_mode.deadline = deadline
    replayer, slots = (
        Replayer(capture, undo_mode, variation),
        [slot for slot, _ in capture.alarm.losses if slot is not None],
    )
    with replayer.playing(slots) as result:
        if any(isinstance(error, NeedsOtherRanks) for _, error in result.errors):
            return None
        gradients = result.gradients()
        if not (gradients or slots) or any(slot not in result.values for slot in slots):
            return None
        if result.errors and not gradients:
            return None
        parts = read_scalars([squared_norms([gradient]) for gradient in gradients.values()])
        squares = [sum(part) / replayer.pending_scale**2 for part in parts]
        figures = Figures(sum(as_float(result.values[slot]) for slot in slots), math.sqrt(sum(squares)))
        return Measurement(figures, list(zip(gradients, squares, strict=True)))
