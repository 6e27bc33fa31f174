"""Judge an update one step late, so that the host never waits for the card.

A fused optimizer leaves an update out, on the card, if its `found_inf` is set. So the weights are still intact when the
readings arrive. What the script has done on the host meanwhile, such as a scheduler's step, is put back.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend import optimizers, torch_compat
from whynan.backend.late_scalars import LateScalars, can_be_read_late
from whynan.backend.tensors import PendingScalar, all_finite, flag_of, pending_scalar, squared_norms
from whynan.capture.alarms import Alarm, Answer, Lag
from whynan.capture.buffers import BufferCopy
from whynan.capture.symptoms import BadGradient, BadLoss
from whynan.support.messages import say
from whynan.watcher.checks.side_checks import SideChecks
from whynan.watcher.checks.update import Update
from whynan.watcher.optimizer_notes import OptimizerNotes
from whynan.watcher.roots import Root
from whynan.watcher.state import Watcher

# Notes a step that a scaler skipped, and returns an alarm if it has stopped learning.
CountSkip = Callable[[OptimizerNotes, Alarm], Alarm | None]


class LateUpdate(NamedTuple):
    """An update that has been made, or left out on the card, and whose readings are on their way."""

    update: Update
    # As it would have been raised then, but for its symptom.
    alarm: Alarm
    # The losses, the squared norms of the gradients and of the buffers, the scale, and the norm before clipping.
    readings: LateScalars
    slots: list[Any]
    rate: float | None
    is_scaled: bool
    # Each root's buffers before the step and after it.
    buffers: list[tuple[Root, list[BufferCopy], list[BufferCopy]]]


def is_routine(watcher: Watcher, side: SideChecks, update: Update) -> bool:
    """Whether it is an ordinary update on one card, at whose fault the run would stop. Only then can a check wait."""
    notes, tape, pending = update.notes, watcher.tapes.current, watcher.pending
    if notes.is_on_host or not (pending.losses and can_be_read_late(pending.losses[0][1])):
        return False
    is_ordinary = not (notes.skips or notes.is_sharded or update.engine or len(watcher.optimizers) > 1)
    has_more = tape.written or tape.output_flags or side.suspect or pending.failed_test or update.closure_calls > 1
    is_stopped_plainly = watcher.settings.on_fault == "stop" and not (watcher.is_demanding or watcher.looks_for_spikes)
    return is_ordinary and is_stopped_plainly and not has_more and notes.is_on_one_device


def begin(watcher: Watcher, side: SideChecks, update: Update) -> LateUpdate | None:
    optimizer, scaler, pending = update.optimizer, update.scaler, watcher.pending
    losses, gradients = [loss for _, loss in pending.losses], squared_norms(optimizers.gradients_of(optimizer))
    scale = None if scaler is None else torch_compat.scale_tensor(scaler)
    before = [(root, root.buffers.copies) for root in watcher.roots.active]
    of_buffers, scales = side.pending_norms(), [] if scale is None else [pending_scalar(scale)]
    if not gradients or not _are_on_one_card([*losses, *gradients], [*of_buffers, *scales]):
        return None
    unclipped = pending.take_norm_before_clipping()
    readings = LateScalars([losses, gradients, of_buffers, scales, [] if unclipped is None else [unclipped]])
    update.gate = flag_of(readings.on_device[: len(losses) + len(gradients)])
    if scaler is None:
        close_gate(update)
    side.commit()
    lag = Lag(_undoing(update), pending.random_at_start)
    alarm = watcher.alarm(BadGradient(), optimizer=optimizer, updater=optimizer, can_skip=False, lag=lag)
    slots, is_scaled = (
        [slot for slot, _ in pending.losses],
        bool(scales) and not torch_compat.has_unscaled(scaler, optimizer),
    )
    pending.drop_losses()
    buffers = [(root, copies, root.buffers.copies) for root, copies in before]
    return LateUpdate(update, alarm, readings, slots, optimizers.learning_rate(optimizer), is_scaled, buffers)


def _are_on_one_card(gating: list[PendingScalar], others: list[PendingScalar]) -> bool:
    devices = {scalar.device for scalar in (*gating, *others) if isinstance(scalar, Tensor)}
    return len(devices) == 1 and all(map(can_be_read_late, gating))


def close_gate(update: Update) -> None:
    scalers = vars(update.optimizer).get("found_inf")
    update.optimizer.found_inf = update.gate if scalers is None else torch.maximum(scalers, update.gate)  # type: ignore[arg-type]


def _undoing(update: Update) -> list[Callable[[], object]]:
    """What puts the rates, the schedulers and the scaler back to how they are now."""
    schedulers = filter(None, (alive() for alive in update.notes.schedulers))
    tables: list[Any] = [*update.optimizer.param_groups, *map(vars, schedulers)]
    undo: list[Callable[[], object]] = [functools.partial(table.update, dict(table)) for table in tables]
    tensors = [] if update.scaler is None else torch_compat.scaler_state(update.scaler)
    tensors += [group["lr"] for group in update.optimizer.param_groups if isinstance(group["lr"], Tensor)]
    return undo + [functools.partial(tensor.copy_, tensor.clone()) for tensor in tensors]


def judge(side: SideChecks, late: LateUpdate, count_skip: CountSkip) -> None:
    watcher = side.watcher
    losses, squares, of_buffers, scales, unclipped = late.readings.read()
    scale, squared_norm = next(iter(scales), None), sum(squares)
    unscaled = squared_norm / (scale * scale) if scale and late.is_scaled else squared_norm
    past = sum(losses), unclipped[0] * unclipped[0] if unclipped else unscaled, late.rate, scale
    watcher.history.updates.append((late.alarm.step, *past, late.update.notes.serial))
    if not all_finite((*losses, *squares)):
        tapes = list(dict.fromkeys([*late.alarm.tapes, *watcher.tapes.all()]))
        alarm = dataclasses.replace(
            late.alarm, losses=list(zip(late.slots, losses, strict=True)), scale=scale, tapes=tapes
        )
        _answer(watcher, late, alarm, squared_norm, count_skip)
    elif all_finite(of_buffers):
        late.alarm.tape.let_go_after_all()
    else:
        side.raise_each(_buffer_alarms(side, late, of_buffers), watcher.respond)


def _answer(watcher: Watcher, late: LateUpdate, alarm: Alarm, squared_norm: float, count_skip: CountSkip) -> None:
    if (bad := next((pair for pair in alarm.losses if not math.isfinite(pair[1])), None)) is not None:
        watcher.respond(dataclasses.replace(alarm, symptom=BadLoss(slot=bad[0], value=bad[1])))
    elif alarm.scale is not None:
        skip = count_skip(late.update.notes, dataclasses.replace(alarm, tapes=late.alarm.tapes, lag=None))
        if skip is not None:
            watcher.respond(dataclasses.replace(skip, tapes=alarm.tapes))
    elif watcher.respond(dataclasses.replace(alarm, tentative=math.isinf(squared_norm))) is Answer.HARMLESS:
        say(f"the update at step {alarm.step} was left out: the norm of its gradients is beyond float32.")


def _buffer_alarms(side: SideChecks, late: LateUpdate, readings: list[float]) -> list[Alarm]:
    """The update was made, since a buffer may hold a non-finite value on purpose."""
    for root, before, _ in late.buffers:
        root.buffers.copies = before
    found = side.alarms_of_roots([root for root, _, _ in late.buffers], readings)
    for root, _, after in late.buffers:
        root.buffers.copies = after
    return [dataclasses.replace(each, tape=late.alarm.tape, step=late.alarm.step, can_skip=False) for each in found]
