"""Judge each update: before it, from the loss and the gradients; after it, where it might do harm by itself."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor

from whynan.backend import optimizers, torch_compat
from whynan.backend.device_asserts import has_lost_device
from whynan.backend.free_memory import is_out_of_memory
from whynan.backend.late_scalars import LateScalars
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import (
    StorageMap,
    all_finite,
    is_bad,
    read_scalars,
    small_squared_norm,
    squared_norms,
    storage_of,
)
from whynan.capture import flows
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.history import PastUpdate
from whynan.capture.symptoms import BadGradient, BadLoss, EndlessSkips, PeerFault
from whynan.capture.tape import Tape
from whynan.source.places import place_of
from whynan.support.messages import say
from whynan.support.sites import calling_site
from whynan.watcher.checks import late_updates, readings, risky_updates, update_results
from whynan.watcher.checks.backward_updates import BackwardUpdates
from whynan.watcher.checks.late_updates import LateUpdate
from whynan.watcher.checks.outputs import Outputs, is_alarming
from whynan.watcher.checks.readings import Readings
from whynan.watcher.checks.saved_weights import SavedWeights
from whynan.watcher.checks.side_checks import SideChecks
from whynan.watcher.checks.spikes import Spikes
from whynan.watcher.checks.update import Update
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.state import Watcher

# A scaler that starts too high skips a few steps. At the end of a run, a replay at a scale of 1 settles it.
LONG_ROW = 6


class Updates:
    """Decides whether each optimizer update is a fault, and counts the updates."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.notes = watcher.optimizers
        self.side = SideChecks(watcher)
        self.spikes = Spikes(watcher)
        self.outputs = Outputs(watcher)
        self.saved = SavedWeights(self.side)
        self.in_backward = BackwardUpdates(self.side, self._count_in_backward)
        self._late: LateUpdate | None = None
        # By storage: the last optimizer of each parameter.
        self._trained_by: StorageMap[OptimizerNotes] = StorageMap()
        # Only under `--light`. If an optimizer's update needs no check, this counts it and returns True.
        self.skips_check: Callable[[Any], bool] | None = None
        # DeepSpeed's engine, while it makes an update of one step for each parameter group.
        self.engine: Any = None
        self.is_engine_starting = False
        # The backward passes before the last update, and the most that any update took.
        self._passes_before = self._most_passes = 0

    @property
    def has_fallen_silent(self) -> bool:
        """Whether backward passes go on with no optimizer's update between them any more."""
        return self.watcher.counts.passes - self._passes_before > self._most_passes + 1

    def notes_of(self, optimizer: Any) -> OptimizerNotes:
        return self.notes.ensure(optimizer, OptimizerNotes)

    def carry_count_over(self, optimizer: Any) -> None:
        """A new optimizer for a model that has been trained goes on counting its updates."""
        notes, trained_by = self.notes_of(optimizer), self._trained_by
        with torch_compat.without_function_modes():
            storages = [
                storage for storage in map(storage_of, optimizer.param_groups[-1]["params"]) if storage is not None
            ]
        for storage in storages if not notes.steps else ():
            if (earlier := trained_by.get(storage)) is not None and earlier is not notes:
                notes.earlier_steps = max(notes.earlier_steps, earlier.total_steps)
            trained_by.set(storage, notes)

    def note_start(self) -> None:
        """Called before the first update of each optimizer, or by hand."""
        watcher = self.watcher
        self.saved.note_start()
        losses = (slot for slot, _ in watcher.pending.losses)
        watcher.provenance.loss_lines.update(flows.lines_of_loss(watcher.tapes.current, losses))

    def judge(self, update: Update) -> None:
        """Called with the gradients ready and the weights untouched."""
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        if self._late is not None:
            self.catch_up()
        if not notes.state_ids.isdisjoint(watcher.tapes.current.first_seen_ids):
            notes.needs_review = True  # The script has read or written the optimizer's state.
        reviewing = notes.needs_review or notes.steps % optimizers.REVIEW_INTERVAL == 0
        if reviewing:
            notes.review(optimizer)
            if not (notes.steps or watcher.settings.light):
                self.note_start()
        elif self._passes_quickly(update) or self._put_off(update):
            return
        others = self._other_optimizers(optimizer)
        pending, tape = watcher.pending, watcher.tapes.current
        is_doubted = not pending.losses and bool(pending.cleared_losses)
        is_untouched = tape.passes == len(pending.cleared_losses) == 1 and not tape.gradients_read
        pending.recall_cleared_losses()
        read = Readings(*read_scalars(readings.measure(self.side, self.outputs, update, others)))
        if is_doubted and not (is_untouched and 0 < sum(read.squared_norms) < math.inf):
            # The gradients that the script cleared were these, or it may have put others in their place.
            pending.drop_losses()
            read = read._replace(losses=[])
        self._judge_readings(update, read, others, reviewing)

    def _put_off(self, update: Update) -> bool:
        """Leave the readings on their way, if that spares a wait for the card. Returns whether it did."""
        if self.watcher.settings.light or not late_updates.is_routine(self.watcher, self.side, update):
            return False
        is_risky = risky_updates.is_risky(update)
        if optimizers.is_fused(update.optimizer) and not is_risky:
            self._late = late_updates.begin(self.watcher, self.side, update)
            return self._late is not None
        if update.scaler is not None:
            can_wait = torch_compat.runs_step_hooks(update.optimizer)
        else:
            can_wait = is_risky and risky_updates.begin(self.watcher, update)
        if can_wait:
            update.awaited = LateScalars(readings.measure(self.side, self.outputs, update, []))
        return update.awaited is not None

    def judge_awaited(self, update: Update) -> None:
        """There has been a wait for the card, so the readings are here."""
        awaited, update.awaited = update.awaited, None
        if awaited is not None:
            read = Readings(*awaited.read())
            if update.is_ahead_of_check and not all_finite([*read.squared_norms, *read.side_checks]):
                risky_updates.keep_weights_for_replay(self.watcher, update)
            self._judge_readings(update, read, [], reviewing=False)

    def _judge_readings(self, update: Update, read: Readings, others: list[Any], reviewing: bool) -> None:
        watcher, notes, losses, squared_norm = self.watcher, update.notes, read.losses, sum(read.squared_norms)
        unclipped = read.norm_before_clipping
        self._remember(update, losses, unclipped[0] * unclipped[0] if unclipped else squared_norm, read.scale)

        alarm = None
        if not math.isfinite(squared_norm + sum(losses)):
            alarm = self._alarm_for(update, losses, read.scale)
        elif notes.skips:
            notes.forget_skips()
        side_alarms = [] if alarm is not None else self.side.alarms(read.side_checks)
        if alarm is None and not side_alarms and any(map(is_alarming, read.largest_outputs)):
            self.outputs.judge_conversions()
        # A line search tries steps that are too long on purpose.
        is_plain = math.isfinite(squared_norm + sum(losses)) and update.closure_calls <= 1
        if watcher.looks_for_spikes and is_plain and not side_alarms:
            alarm = self._spike(update, losses)
        answer = self._answer(update, alarm, side_alarms, are_ranks_calm=read.ranks_in_doubt == [0])
        self.spikes.conclude(answer)
        update.is_skipped = answer.skips_update
        self.side.commit(retake=update.is_skipped)
        if answer is Answer.HARMLESS and not notes.skips:
            self._prepare(update, squared_norm, reviewing)
        if not all_finite(read.others_squared_norms):
            self._keep_step_for(others, update)
        notes.spoiled_in = None
        watcher.pending.drop_losses()
        if is_plain and not update.is_skipped and update.engine is None:
            self._measure_if_due(update, notes.needs_review, watcher.looks_for_spikes or watcher.counts.is_thorough)

    def catch_up(self) -> None:
        """Judge the update whose readings were left on their way. Whatever else goes wrong now may come of that."""
        late, self._late = self._late, None
        if late is not None:
            with torch_compat.without_function_modes():
                late_updates.judge(self.side, late, self._count_skip)

    def _count_in_backward(self, optimizer: Any, losses: list[float]) -> None:
        update = Update(optimizer, self.notes_of(optimizer))
        self._remember(update, losses, math.nan, [])
        self.watcher.pending.drop_losses()
        update.notes.steps -= 1  # It has been counted as it stepped.
        self.count(update)

    def _spike(self, update: Update, losses: list[float]) -> Alarm | None:
        watcher, past = self.watcher, PastUpdate._make(self.watcher.history.updates[-1])
        # An engine's gradients may be scaled, or one rank's part of them.
        is_whole = update.engine is None and math.isfinite(past.squared_gradient_norm)
        norm = math.sqrt(past.squared_gradient_norm) if is_whole else 0.0
        is_agreed = update.notes.is_sharded or update.engine is not None
        is_agreed |= watcher.settings.drops_updates and bool(watcher.roots.replicated)
        alarm = self.spikes.judge(update.optimizer, watcher.counts.step, _paired(watcher, losses), norm, not is_agreed)
        replayed = update.optimizer if update.engine is None else None
        return alarm and dataclasses.replace(alarm, optimizer=replayed, scale=past.loss_scale)

    def _measure_if_due(self, update: Update, is_new: bool, is_wanted: bool) -> None:
        """Without `is_wanted`, only an update at which a divergence may begin is measured."""
        notes, (step, _, squared_norm, rate, _, _) = update.notes, self.watcher.history.updates[-1]
        is_notable = notes.moves.is_notable(notes.steps, squared_norm, rate) or is_new
        if (is_notable or is_wanted) and not (notes.is_sharded or self.watcher.settings.light):
            notes.moves.begin(update.optimizer, step, notes.steps, is_notable, update.weights_before())

    def judge_engines_skip(self, update: Update, scale: float | None) -> None:
        """The engine found a non-finite gradient on some rank, and has cleared them all."""
        watcher = self.watcher
        (losses,) = read_scalars([[loss for _, loss in watcher.pending.losses]])
        self._remember(update, losses, math.inf, [] if scale is None else [scale])
        alarm = loss_alarm(watcher, losses) or watcher.alarm(BadGradient(), losses=_paired(watcher, losses))
        alarm = dataclasses.replace(alarm, engine=update.engine, scale=scale)
        update.is_skipped = True
        watcher.pending.drop_losses()
        is_scalers_skip = alarm.symptom.is_in_gradients and scale is not None
        self._answer(update, self._count_skip(update.notes, alarm) if is_scalers_skip else alarm, [])

    def judge_elsewhere(self, optimizer: Any) -> None:
        """For a thread that trains while another is being taped."""
        self.watcher.say_once(
            "several threads train at once, and one is taped. Of the others only the gradients are checked, "
            "and only under torch's own optimizers."
        )
        with torch_compat.without_function_modes():
            gradients = optimizers.gradients_of(optimizer) if optimizers.is_well_known(optimizer) else []
            is_calm = all_finite(read_scalars([squared_norms(gradients)])[0])
            if not is_calm and (parameter := _with_bad_gradient(optimizer)) is not None:
                tape, step = Tape(0, 0, 0), self.notes_of(optimizer).steps
                alarm = Alarm(BadGradient(parameter=parameter), step, [tape], tape, calling_site(), optimizer=optimizer)
                self.watcher.respond(dataclasses.replace(alarm, is_on_untaped_thread=True, can_skip=False))
        self.notes_of(optimizer).steps += 1

    def _passes_quickly(self, update: Update) -> bool:
        """A short cut for float32 on the CPU, where the general route would cost more than the check itself."""
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        has_more = watcher.roots.active or watcher.tapes.current.written or self.side.suspect or notes.skips
        has_more = has_more or watcher.counts.onset_step is not None or bool(watcher.tapes.current.output_flags)
        if has_more or update.scaler or not notes.is_on_host or len(self.notes) > 1 or watcher.is_demanding:
            return False
        measure = small_squared_norm if notes.is_small_and_plain else squared_norms
        squares = measure(optimizers.gradients_of(optimizer))
        squared_norm = squares[0] if len(squares) == 1 else None
        loss = watcher.pending.losses[0][1] if len(watcher.pending.losses) == 1 else None
        if type(loss) is not float or type(squared_norm) is not float:
            return False
        if not (math.isfinite(loss) and squared_norm < optimizers.SAFE_SQUARED_NORM):
            return False
        if not optimizers.is_trusted(optimizer):
            self._prepare(update, squared_norm, reviewing=False)
        rate = optimizers.learning_rate(optimizer)
        if type(unclipped := watcher.pending.take_norm_before_clipping()) is float:
            squared_norm = unclipped * unclipped
        watcher.history.updates.append((watcher.counts.updates, loss, squared_norm, rate, None, notes.serial))
        watcher.pending.drop_losses()
        self._measure_if_due(update, False, False)
        return True

    def _other_optimizers(self, optimizer: Any) -> list[Any]:
        if len(self.notes) < 2 or not self.watcher.tapes.current.passes:
            return []
        # Another thread's backward pass writes `.grad` without the GIL, and reading it meanwhile can crash.
        ours = [other for other, notes in self.notes.items() if notes.thread == get_ident()]
        return [other for other in ours if other is not optimizer and other.param_groups]

    def _keep_step_for(self, others: list[Any], update: Update) -> None:
        """Their turn may come next, and a replay then needs the weights that this update is about to move."""
        if (snapshot := update.snapshot or update.snapshot_on_host()) is not None:
            self.watcher.tapes.current.overwritten += snapshot.values
        for other in others:
            self.notes_of(other).spoiled_in = self.watcher.alarm(BadGradient())

    def _remember(self, update: Update, losses: list[float], squared_norm: float, scales: list[float]) -> None:
        scale = scales[0] if scales else None
        if scale and update.is_scaled:
            squared_norm /= scale * scale
        loss = sum(losses) if losses else None
        rate = optimizers.learning_rate(update.optimizer)
        self.watcher.history.updates.append(
            (self.watcher.counts.updates, loss, squared_norm, rate, scale, update.notes.serial)
        )

    def _alarm_for(self, update: Update, losses: list[float], scales: list[float]) -> Alarm | None:
        watcher, optimizer, notes = self.watcher, update.optimizer, update.notes
        alarm = loss_alarm(watcher, losses)
        if alarm is None:
            parameter = _with_bad_gradient(optimizer)
            if parameter is None:
                return None  # Only the norm overflowed.
            symptom = BadGradient(parameter=parameter if update.engine is None else None)
            alarm = watcher.alarm(symptom, losses=_paired(watcher, losses))
            if notes.spoiled_in is not None and not watcher.tapes.current.passes:
                tapes = list(dict.fromkeys([*notes.spoiled_in.tapes, *alarm.tapes]))
                alarm = dataclasses.replace(alarm, tape=notes.spoiled_in.tape, tapes=tapes)
        # An engine's optimizer has a flat copy of the weights, which no replay of the model reaches.
        replayed = optimizer if update.engine is None else None
        alarm = dataclasses.replace(alarm, optimizer=replayed, engine=update.engine, scale=next(iter(scales), None))
        is_gradient = alarm.symptom.is_in_gradients
        if is_gradient and scales:
            return self._count_skip(notes, alarm)
        if update.is_ahead_of_check:
            update.doubt = alarm
            return None
        searches = optimizer.param_groups[0].get("line_search_fn") is not None and update.closure_calls > 1
        may_cope = searches or (is_gradient and not optimizers.is_well_known(optimizer))
        if not may_cope or notes.is_sharded or update.engine is not None or watcher.settings.on_fault == "skip":
            return alarm
        if update.doubt is None:
            if (here := update.snapshot_on_host()) is None:
                return alarm
            update.doubt, update.snapshot = alarm, update.snapshot or here
            alarm.tape.overwritten += here.values
        return None

    def _count_skip(self, notes: OptimizerNotes, alarm: Alarm) -> Alarm | None:
        notes.skips += 1
        symptom = EndlessSkips(parameter=alarm.symptom.state_tensor, count=notes.skips)
        alarm = dataclasses.replace(alarm, symptom=symptom, first_skip=notes.first_skip)
        # No later tape is needed to go back to this one, since the weights stand still.
        kept = dataclasses.replace(alarm, tapes=alarm.tapes[-2:], optimizer=None)
        if _may_have_stopped_learning(alarm, notes.skips):
            # The run may end like this, and then its model has to be there for the diagnosis.
            kept = dataclasses.replace(kept, optimizer=alarm.optimizer, kept_alive=alarm.tape.modules())
        notes.first_skip = notes.first_skip or kept
        notes.last_skip = kept
        return alarm if alarm.scale is not None and alarm.scale <= 1 else None

    def _answer(
        self, update: Update, alarm: Alarm | None, side_alarms: list[Alarm], are_ranks_calm: bool = False
    ) -> Answer:
        watcher = self.watcher
        answer = Answer.HARMLESS
        if side_alarms:
            answer = self.side.raise_each([_during(update, each) for each in side_alarms], watcher.respond)
        saw_fault = alarm is not None or answer.skips_update
        if not are_ranks_calm and float(watcher.add_over_ranks(update, float(saw_fault))) and not saw_fault:
            alarm = watcher.alarm(
                PeerFault(), optimizer=None if update.engine else update.optimizer, engine=update.engine
            )
        if alarm is not None:
            alarm = dataclasses.replace(_during(update, alarm), closure=update.closure)
            if update.closure_calls > 1:
                alarm = dataclasses.replace(alarm, snapshot=update.snapshot, weights="moved")
            answer = watcher.respond(alarm)
        return answer

    def _prepare(self, update: Update, squared_norm: float, reviewing: bool) -> None:
        if (alarm := update_results.prepare(self.side, update, squared_norm, reviewing)) is not None:
            update.is_skipped = self.watcher.respond(_during(update, alarm)).skips_update

    def next_closure_call(self, update: Update) -> None:
        """The optimizer has moved the weights and wants the loss again, as L-BFGS does."""
        self.judge_awaited(update)
        update.is_ahead_of_check = False
        self.watcher.start_new_tape()
        self.watcher.tapes.current.is_inside_update = True

    def _judge_result(self, update: Update) -> None:
        is_finite = update_results.is_finite(self.side, update)
        self.judge_awaited(update)
        if not is_finite:
            update_results.raise_for_result(self.side, update)

    def judge_broken(self, update: Update) -> None:
        """The optimizer has raised an error, perhaps after it moved some of the weights."""
        error = sys.exc_info()[1]
        can_read_weights = isinstance(error, Exception) and not (is_out_of_memory(error) or has_lost_device(error))
        if update.needs_check_afterwards and can_read_weights:
            self._judge_result(update)
            update.notes.moves.pending = None
            risky_updates.keep_for_a_crash(self.watcher, update)

    def finish(self, update: Update) -> None:
        if update.needs_check_afterwards:
            self._judge_result(update)
        if update.notes.moves.pending is not None:
            update.notes.moves.finish(update.optimizer, not update.is_skipped)
        if update.engine is None:
            self.count(update)

    def count(self, update: Update) -> None:
        """The update is over, made or skipped."""
        watcher, notes = self.watcher, update.notes
        if notes.needs_review:
            notes.note_state(update.optimizer)
        notes.steps += 1
        notes.needs_review &= bool(notes.skips) or update.is_skipped
        if watcher.counts.passes - self._passes_before > self._most_passes:
            self._most_passes = watcher.counts.passes - self._passes_before
        self._passes_before = watcher.counts.passes
        watcher.counts.count_update()
        watcher.pending.end_update()
        watcher.start_new_tape()
        if not (notes.skips or update.is_skipped or update.depth is None):
            watcher.stretches.begin(notes)
        watcher.announce_update()

    def abandon(self, update: Update, error: BaseException) -> None:
        """The step ended in an error that whynan raised or passed on."""
        watcher = self.watcher
        watcher.pending.drop_losses()
        watcher.pending.end_update()
        update.notes.forget_skips()
        update.notes.moves.pending = None
        self.spikes.conclude(Answer.after(error))
        self.side.commit(retake=True)
        watcher.start_new_tape()

    def pass_over_failed_test(self) -> None:
        """A script that gives up and builds a new optimizer, as a search for a learning rate does, is left to run."""
        failed = self.watcher.pending.take_failed_test()
        if failed is not None and failed.gives_up:
            place = place_of(failed.alarm.site)
            say(
                f"at step {failed.alarm.step} the script's own test at {place.file}:{place.line} found a non-finite "
                "value. It goes on with another optimizer, so that is not diagnosed. Without the test, it would be."
            )

    def at_exit(self) -> None:
        self.catch_up()
        side_alarms = self.side.alarms(read_scalars([self.side.pending_norms(is_last=True)])[0])
        self.side.raise_each(side_alarms, self.watcher.respond)
        self.outputs.judge_conversions()
        self.saved.at_exit()
        for _, notes in self.notes.items():
            if notes.last_skip is not None and _may_have_stopped_learning(notes.last_skip, notes.skips):
                self.watcher.respond(dataclasses.replace(notes.last_skip, tentative=True))


def loss_alarm(watcher: Watcher, losses: list[float], **details: Any) -> Alarm | None:
    paired = _paired(watcher, losses)
    bad = next(((slot, value) for slot, value in paired if not math.isfinite(value)), None)
    return None if bad is None else watcher.alarm(BadLoss(slot=bad[0], value=bad[1]), losses=paired, **details)


def _paired(watcher: Watcher, losses: list[float]) -> list[tuple[Any, float]]:
    return [(slot, value) for (slot, _), value in zip(watcher.pending.losses, losses, strict=True)]


def _may_have_stopped_learning(skip: Alarm, count: int) -> bool:
    """DeepSpeed dies of its next skip once the scale is down to 1."""
    return count >= LONG_ROW or (skip.engine is not None and skip.scale is not None and skip.scale <= 2)


def _with_bad_gradient(optimizer: Any) -> Tensor | None:
    return next((p for p in parameters_of(optimizer) if p.grad is not None and is_bad(p.grad)), None)


def _during(update: Update, alarm: Alarm) -> Alarm:
    can_skip = update.scaler is not None or update.step_cell is not None
    if update.engine is not None:
        # An engine that has decided to step cannot be kept from it on all its ranks.
        can_skip = update.is_skipped
    if update.is_ahead_of_check:
        alarm = dataclasses.replace(alarm, snapshot=update.snapshot, weights="overwritten")
    return dataclasses.replace(alarm, updater=update.optimizer, engine=update.engine, can_skip=can_skip)
