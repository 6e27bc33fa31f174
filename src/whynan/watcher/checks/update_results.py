"""Check the weights and the state after an update that could do harm even with finite gradients."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from whynan.backend import free_memory, optimizers, torch_compat, trial_updates
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import (
    all_finite,
    has_nan,
    is_bad,
    read_scalars,
    squared_norms,
)
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.snapshots import snapshot_if_room
from whynan.capture.symptoms import BadOptimizerState, BadUpdate
from whynan.watcher.checks.risky_updates import is_risky
from whynan.watcher.checks.side_checks import SideChecks
from whynan.watcher.checks.update import Update

_STEPS_BETWEEN_WHOLE_TABLES = 32 * optimizers.REVIEW_INTERVAL


def prepare(side: SideChecks, update: Update, squared_norm: float, reviewing: bool) -> Alarm | None:
    """Decide whether the update's result needs a look, and keep the weights safe from it. An alarm foretells it."""
    optimizer, notes = update.optimizer, update.notes
    is_calm = squared_norm < optimizers.SAFE_SQUARED_NORM
    is_always_risky = is_risky(update)
    thorough = side.watcher.counts.is_thorough
    if is_calm and not (is_always_risky or reviewing or thorough):
        return None
    update.check_afterwards = True
    if notes.needs_review:
        tolerate_masks(side, optimizer)
    # A state that was loaded, or that the script has touched, may hold anything.
    has_new_state = notes.needs_review and (bool(optimizer.state) or notes.is_cheap_to_copy())
    if update.snapshot is not None or (is_calm and not (is_always_risky or has_new_state or thorough)):
        return None
    can_try = trial_updates.is_possible(optimizer) and not notes.is_sharded and update.engine is None
    # A first update allocates the state, for which a copy on the device might leave no room.
    is_growing = optimizers.has_new_parameters(optimizer) or not notes.steps
    if thorough or notes.is_cheap_to_copy() or not can_try or (is_always_risky and not is_growing):
        to_host = thorough or (is_growing and not notes.is_cheap_to_copy())
        update.snapshot = snapshot_if_room(optimizer, to_host)
    update.lacks_room = update.snapshot is None
    return _foresee(side, update) if update.snapshot is None and can_try else None


def _foresee(side: SideChecks, update: Update) -> Alarm | None:
    """That takes as long as the update itself, but next to no memory."""
    is_scaled = update.scaler is not None and not torch_compat.has_unscaled(update.scaler, update.optimizer)
    scale = torch_compat.scale_tensor(update.scaler) if is_scaled else None
    try:
        for results in trial_updates.results(update.optimizer, scale):
            if all_finite(read_scalars([squared_norms([tensor for _, _, tensor in results])])[0]):
                continue
            for parameter, key, tensor in results:
                state = dict(optimizers.state_tensors(update.optimizer, parameter))
                before = parameter if key is None else state.get(key)
                if side.is_harmed(tensor, like=before):
                    update.check_afterwards = False
                    return _alarm_for(side, update, parameter, key, tentative=False)
    except Exception as error:  # Either memory is short, or the real step is about to raise the same.
        free_memory.release(error)
    return None


def _alarm_for(side: SideChecks, update: Update, parameter: Tensor, key: str | None, tentative: bool) -> Alarm:
    return side.watcher.alarm(
        BadUpdate(parameter=parameter) if key is None else BadOptimizerState(parameter=parameter, key=key),
        tentative=tentative,
        optimizer=update.optimizer,
        closure=update.closure,
        engine=update.engine,
        can_skip=update.engine is None,
    )


def tolerate_masks(side: SideChecks, optimizer: Any) -> None:
    """A parameter may start with infinities on purpose, as forbidden transitions do."""
    parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
    if not all_finite(read_scalars([side.parameter_norms(parameters)])[0]):
        for parameter in parameters:
            if is_bad(parameter):
                side.tolerate(parameter)


def is_finite(side: SideChecks, update: Update) -> bool:
    """On a device this waits. Any later, and the script could have saved the bad weights."""
    optimizer = update.optimizer
    is_whole = update.notes.steps % _STEPS_BETWEEN_WHOLE_TABLES == 0 or side.watcher.counts.is_thorough
    looked_at = []
    for parameter in _stepped(optimizer):
        tensors = [parameter, *(tensor for _, tensor in optimizers.state_tensors(optimizer, parameter))]
        looked_at += tensors if is_whole else _touched_rows(parameter, tensors)
    return all_finite(read_scalars([side.parameter_norms(looked_at)])[0])


def _stepped(optimizer: Any) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.grad is not None or p in optimizer.state]


def _touched_rows(parameter: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """With a sparse gradient, only the rows that it names. Otherwise the tensors as they are."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        return tensors
    rows = torch_compat.sparse_rows(parameter.grad)
    return [t.detach()[rows] if t.shape == parameter.shape and not t.is_sparse else t for t in tensors]


def raise_for_result(side: SideChecks, update: Update) -> None:
    parameters = _stepped(update.optimizer)
    harmed: list[tuple[Tensor, str | None, Tensor]] = [(p, None, p) for p in parameters if side.is_harmed(p)] or [
        (p, key, tensor)
        for p in parameters
        for key, tensor in optimizers.state_tensors(update.optimizer, p)
        if side.is_harmed(tensor)
    ]
    if not harmed:
        return
    alarm = update.doubt
    if alarm is None:
        parameter, key, tensor = harmed[0]
        alarm = _alarm_for(side, update, parameter, key, tentative=not has_nan(tensor))
        if update.snapshot is not None and not alarm.tape.is_inside_update:
            alarm.tape.overwritten += update.snapshot.values
    alarm = dataclasses.replace(alarm, snapshot=update.snapshot, weights="overwritten", lacked_room=update.lacks_room)
    if side.watcher.respond(alarm) is Answer.HARMLESS:
        for _, _, tensor in harmed:
            side.tolerate(tensor)
