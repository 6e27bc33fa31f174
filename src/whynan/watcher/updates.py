"""Judge each update: before it, from the loss and the gradients; after it, where it might do harm by itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor

from whynan import torch_compat
from whynan.watcher import finiteness, optimizers
from whynan.watcher.alarms import Alarm, Answer
from whynan.watcher.finiteness import Figure, all_finite
from whynan.watcher.optimizers import OptimizerNotes
from whynan.watcher.side_checks import SideChecks
from whynan.watcher.snapshots import UpdateSnapshot, parameters_of
from whynan.watcher.state import Watcher

# A scaler that starts too high skips a few steps. At the end of a run, a replay at a scale of 1 settles it.
LONG_ROW = 6
_KEPT_GRADIENT_BYTES = 256 << 20


@dataclasses.dataclass(slots=True)
class Update:
    """One outermost `optimizer.step` or `scaler.step`, while it runs."""

    optimizer: Any
    notes: OptimizerNotes
    scaler: Any = None
    closure: Any = None
    closure_calls: int = 0
    snapshot: UpdateSnapshot | None = None
    check_afterwards: bool = False
    # A bad loss or gradient that this optimizer might cope with.
    doubt: Alarm | None = None
    # The frame that runs the step, and how to resume the watcher after it: None if it was paused already.
    frame: FrameType | None = None
    depth: int | None = None


class Updates:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.notes = watcher.optimizers
        self.side = SideChecks(watcher)
        # Only without a tape. Counts an optimizer's update, and returns True, if it needs no judging.
        self.waves_through: Callable[[Any], bool] | None = None
        # Figures from after the last update that are still on their device, and what to do if they are bad.
        self._unread: tuple[list[Figure], Callable[[], object]] | None = None

    def notes_of(self, optimizer: Any) -> OptimizerNotes:
        return self.notes.ensure(optimizer, OptimizerNotes)

    def judge(self, update: Update) -> None:
        """Called with the gradients ready and the weights untouched."""
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        if watcher.tape.strangers and notes.owns_any(watcher.tape.strangers):
            notes.needs_review = True  # The script has had its hands on the optimizer's state.
        reviewing = notes.needs_review or notes.steps % optimizers.REVIEW_INTERVAL == 0
        if reviewing:
            notes.review(optimizer)
        elif self._passes_quickly(update):
            return
        others = self._other_optimizers(optimizer)
        measure = finiteness.small_squared_norm if notes.is_small_and_plain else finiteness.squared_norms
        unread, self._unread = self._unread, None
        scale = None if update.scaler is None else torch_compat.scale_tensor(update.scaler)
        losses, squares, side, scales, late, foreign = finiteness.read(
            [
                [figure for _, figure in watcher.losses],
                measure(optimizers.gradients_of(optimizer)),
                self.side.figures(),
                [] if scale is None else [finiteness.figure_of(scale)],
                unread[0] if unread else [],
                finiteness.squared_norms([g for other in others for g in optimizers.gradients_of(other)]),
            ]
        )
        if unread and not all_finite(late):
            unread[1]()
        squared_norm = sum(squares)
        self._remember(update, losses, squared_norm, scales)

        alarm = None
        if not math.isfinite(squared_norm + sum(losses)):
            alarm = self._alarm_for(update, losses, scales)
        elif notes.skips:
            notes.skips, notes.first_skip, notes.last_skip = 0, None, None
        answer = self._answer(update, alarm, self.side.alarms(side))
        self.side.commit(retake=answer is Answer.SKIP)
        if answer is Answer.SKIP:
            drop_gradients(update)
        elif answer is Answer.HARMLESS and not notes.skips:
            self._prepare(update, squared_norm, reviewing)
        if not all_finite(foreign):
            self._keep_step_for(others, update)
        notes.spoiled_in = None
        watcher.losses = []

    def _passes_quickly(self, update: Update) -> bool:
        """A small model on the host with nothing else to check, where the general route costs more than the look."""
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        has_more = watcher.roots.active or watcher.tape.written or self.side.suspect or self._unread or notes.skips
        if has_more or update.scaler or not notes.is_small_and_plain or len(self.notes) > 1 or watcher.is_demanding:
            return False
        squares = finiteness.small_squared_norm(optimizers.gradients_of(optimizer))
        squared_norm = squares[0] if len(squares) == 1 else None
        loss = watcher.losses[0][1] if len(watcher.losses) == 1 else None
        if type(loss) is not float or type(squared_norm) is not float:
            return False
        if not (math.isfinite(loss) and squared_norm < optimizers.SAFE_SQUARED_NORM):
            return False
        if not (optimizers.is_well_known(optimizer) and optimizers.has_safe_settings(optimizer)):
            self._prepare(update, squared_norm, reviewing=False)
        rate = optimizers.learning_rate(optimizer)
        watcher.history.updates.append((watcher.updates, loss, squared_norm, rate, None, id(notes)))
        watcher.losses = []
        return True

    def _other_optimizers(self, optimizer: Any) -> list[Any]:
        if len(self.notes) < 2 or not self.watcher.tape.passes:
            return []
        # Another thread's backward pass writes `.grad` without the GIL, and reading it meanwhile can crash.
        ours = [other for other, notes in self.notes.items() if notes.thread == get_ident()]
        return [other for other in ours if other is not optimizer and other.param_groups]

    def _keep_step_for(self, others: list[Any], update: Update) -> None:
        """Their turn may come next, and a replay then needs the weights that this update is about to move."""
        if update.notes.fits_on_host():
            self.watcher.tape.overwritten += (update.snapshot or UpdateSnapshot(update.optimizer, to_host=True)).values
        for other in others:
            self.notes_of(other).spoiled_in = self.watcher.alarm("gradient")

    def _remember(self, update: Update, losses: list[float], squared_norm: float, scales: list[float]) -> None:
        scale = scales[0] if scales else None
        if scale and not torch_compat.has_unscaled(update.scaler, update.optimizer):
            squared_norm /= scale * scale
        loss = sum(losses) if losses else None
        rate = optimizers.learning_rate(update.optimizer)
        self.watcher.history.updates.append((self.watcher.updates, loss, squared_norm, rate, scale, id(update.notes)))

    def _alarm_for(self, update: Update, losses: list[float], scales: list[float]) -> Alarm | None:
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        alarm = loss_alarm(watcher, losses)
        if alarm is None:
            spoiled = (p for p in parameters_of(optimizer) if p.grad is not None and finiteness.is_bad(p.grad))
            parameter = next(spoiled, None)
            if parameter is None:
                return None  # Only the norm overflowed.
            alarm = watcher.alarm("gradient", parameter=parameter, losses=_paired(watcher, losses))
            if notes.spoiled_in is not None and not watcher.tape.passes:
                alarm.tape = notes.spoiled_in.tape
                alarm.tapes = list(dict.fromkeys([*notes.spoiled_in.tapes, *alarm.tapes]))
        alarm.optimizer, alarm.scale = optimizer, scales[0] if scales else None
        if alarm.kind == "gradient" and scales:
            return self._count_skip(notes, alarm)
        searches = optimizer.param_groups[0].get("line_search_fn") is not None and update.closure_calls > 1
        may_cope = searches or (alarm.kind == "gradient" and not optimizers.is_well_known(optimizer))
        if may_cope and notes.fits_on_host() and not (notes.is_sharded or watcher.settings.on_fault == "skip"):
            if update.doubt is None:
                update.doubt = alarm
                here = UpdateSnapshot(optimizer, to_host=True)
                alarm.tape.overwritten += here.values
                update.snapshot = update.snapshot or here
            return None
        return alarm

    def _count_skip(self, notes: OptimizerNotes, alarm: Alarm) -> Alarm | None:
        notes.skips += 1
        alarm.kind, alarm.skips, alarm.first_skip = "scaler", notes.skips, notes.first_skip
        # No later tape is needed to go back to this one, since the weights stand still.
        kept = dataclasses.replace(alarm, tapes=alarm.tapes[-2:], optimizer=None)
        if notes.skips >= LONG_ROW:
            # The run may end like this, and then its model has to be there for the diagnosis.
            kept.optimizer, kept.kept_alive = alarm.optimizer, alarm.tape.modules()
        notes.first_skip = notes.first_skip or kept
        notes.last_skip = kept
        return alarm if alarm.scale is not None and alarm.scale <= 1 else None

    def _answer(self, update: Update, alarm: Alarm | None, side_alarms: list[Alarm]) -> Answer:
        watcher = self.watcher
        answer = Answer.HARMLESS
        if alarm is None and side_alarms:
            answer = self.side.raise_each(side_alarms, watcher.respond)
        saw_fault = alarm is not None or answer is Answer.SKIP
        if watcher.agree is not None and watcher.agree(update, saw_fault) and not saw_fault:
            alarm = watcher.alarm("peer", optimizer=update.optimizer)
        if alarm is not None:
            alarm.closure = update.closure
            if update.closure_calls > 1:
                alarm.snapshot, alarm.weights = update.snapshot, "moved"
            answer = watcher.respond(alarm)
        return answer

    def _prepare(self, update: Update, squared_norm: float, reviewing: bool) -> None:
        """Decide whether the update's result needs a look, and whether to copy what it will overwrite."""
        optimizer, notes = update.optimizer, update.notes
        is_calm = squared_norm < optimizers.SAFE_SQUARED_NORM
        is_usual = optimizers.is_well_known(optimizer) and optimizers.has_safe_settings(optimizer)
        thorough = self.watcher.is_thorough
        if is_calm and is_usual and not (reviewing or notes.is_narrow or thorough):
            return
        update.check_afterwards = True
        if notes.needs_review:
            self._tolerate_masks(optimizer)
        if update.snapshot is not None:
            return
        is_rare_risk = not is_calm or optimizers.has_non_finite_setting(optimizer)
        if thorough or is_rare_risk or (notes.is_narrow and _has_new_parameters(optimizer)):
            update.snapshot = UpdateSnapshot(optimizer, to_host=True) if notes.fits_on_host() else None
        elif notes.fits_each_step() and (
            notes.needs_review
            or notes.is_narrow
            or optimizers.is_unusual(optimizer)
            or not optimizers.has_safe_settings(optimizer)
        ):
            update.snapshot = UpdateSnapshot(optimizer, to_host=False)

    def _tolerate_masks(self, optimizer: Any) -> None:
        """A parameter may start with infinities on purpose, as forbidden transitions do."""
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
        if not all_finite(finiteness.read([self.side.parameter_figures(parameters)])[0]):
            for parameter in parameters:
                if finiteness.is_bad(parameter):
                    self.side.tolerate(parameter)

    def next_closure_call(self, update: Update) -> None:
        """The optimizer has moved the weights and wants the loss again, as L-BFGS does."""
        self.watcher.turn_tape()
        self.watcher.tape.is_inside_update = True

    def finish(self, update: Update) -> None:
        watcher = self.watcher
        if update.check_afterwards or update.doubt is not None:
            self.check_result(update)
        if update.notes.needs_review:
            update.notes.note_state(update.optimizer)
        update.notes.steps += 1
        update.notes.needs_review &= bool(update.notes.skips)
        watcher.updates += 1
        watcher.turn_tape()
        for callback in watcher.after_update:
            callback()

    def check_result(self, update: Update) -> None:
        optimizer = update.optimizer
        stepped = [p for p in parameters_of(optimizer) if p.grad is not None or p in optimizer.state]
        state = [tensor for p in stepped for _, tensor in optimizers.state_tensors(optimizer, p)]
        figures = self.side.parameter_figures(stepped + state)
        on_host = all(type(figure) is float for figure in figures)
        if on_host and all_finite(figures):  # type: ignore[arg-type]
            return
        alarm = self.watcher.alarm("parameter", optimizer=optimizer, closure=update.closure, snapshot=update.snapshot)
        if on_host or update.doubt is not None:
            if not all_finite(finiteness.read([figures])[0]):
                self._raise_for_result(alarm, stepped, update.doubt)
            return
        # Reading now would be a second wait for the device, so these go with the next update's.
        if update.notes.size <= _KEPT_GRADIENT_BYTES:
            alarm.gradients = [(p, p.grad) for p in stepped if p.grad is not None]
        self._unread = figures, lambda: self._raise_for_result(alarm, stepped, None)

    def _raise_for_result(self, alarm: Alarm, parameters: list[Tensor], doubt: Alarm | None) -> None:
        harmed: list[tuple[Tensor, str | None, Tensor]] = [
            (p, None, p) for p in parameters if self.side.is_harmed(p)
        ] or [
            (p, key, tensor)
            for p in parameters
            for key, tensor in optimizers.state_tensors(alarm.optimizer, p)
            if self.side.is_harmed(tensor)
        ]
        if not harmed:
            return
        if doubt is not None:
            alarm = dataclasses.replace(doubt, snapshot=alarm.snapshot)
        else:
            alarm.parameter, alarm.state_key, tensor = harmed[0]
            alarm.kind = "parameter" if alarm.state_key is None else "optimizer-state"
            alarm.tentative = not finiteness.has_nan(tensor)
            if alarm.snapshot is not None and not alarm.tape.is_inside_update:
                alarm.tape.overwritten += alarm.snapshot.values
        alarm.weights = "overwritten"
        if self.watcher.respond(alarm) is Answer.HARMLESS:
            for _, _, tensor in harmed:
                self.side.tolerate(tensor)

    def at_exit(self) -> None:
        unread, self._unread = self._unread, None
        if unread and not all_finite(finiteness.read([unread[0]])[0]):
            unread[1]()
        side_alarms = self.side.alarms(finiteness.read([self.side.figures()])[0])
        self.side.raise_each(side_alarms, self.watcher.respond)
        for _, notes in self.notes.items():
            if notes.skips >= LONG_ROW and notes.last_skip is not None:
                self.watcher.respond(dataclasses.replace(notes.last_skip, tentative=True))


def loss_alarm(watcher: Watcher, losses: list[float]) -> Alarm | None:
    paired = _paired(watcher, losses)
    bad = next(((slot, value) for slot, value in paired if not math.isfinite(value)), None)
    return None if bad is None else watcher.alarm("loss", slot=bad[0], value=bad[1], losses=paired)


def _paired(watcher: Watcher, losses: list[float]) -> list[tuple[Any, float]]:
    return [(slot, value) for (slot, _), value in zip(watcher.losses, losses, strict=True)]


def _has_new_parameters(optimizer: Any) -> bool:
    is_stateful = bool(optimizer.state) or "eps" in optimizer.defaults
    return is_stateful and any(p.grad is not None and p not in optimizer.state for p in parameters_of(optimizer))


def drop_gradients(update: Update) -> None:
    """Optimizers pass over a parameter without a gradient, which makes the coming update do nothing."""
    if update.scaler is not None and not torch_compat.has_unscaled(update.scaler, update.optimizer):
        update.scaler.unscale_(update.optimizer)
    for parameter in parameters_of(update.optimizer):
        parameter.grad = None
