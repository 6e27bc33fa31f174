"""Check the weights and the state after an update that could do harm even with finite gradients."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from whynan.backend import optimizers, torch_compat
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import (
    all_finite,
    has_nan,
    is_bad,
    read_scalars,
)
from whynan.capture.alarms import Answer
from whynan.capture.snapshots import snapshot_if_room
from whynan.capture.symptoms import BadOptimizerState, BadUpdate
from whynan.watcher.checks.side_checks import SideChecks
from whynan.watcher.checks.update import Update

_STEPS_BETWEEN_WHOLE_TABLES = 32 * optimizers.REVIEW_INTERVAL


def prepare(side: SideChecks, update: Update, squared_norm: float, reviewing: bool) -> None:
    """Decide whether the update's result needs a look, and whether to copy what it will overwrite."""
    optimizer, notes = update.optimizer, update.notes
    is_calm = squared_norm < optimizers.SAFE_SQUARED_NORM
    is_usual = optimizers.is_trusted(optimizer)
    thorough = side.watcher.is_thorough
    if is_calm and is_usual and not (reviewing or notes.is_narrow or thorough):
        return
    update.check_afterwards = True
    if notes.needs_review:
        tolerate_masks(side, optimizer)
    if update.snapshot is not None:
        return
    is_rare_risk = not is_calm or optimizers.non_finite_rate(optimizer) is not None
    if thorough or is_rare_risk or (notes.is_narrow and _has_new_parameters(optimizer)):
        update.snapshot = update.snapshot_on_host()
    elif notes.fits_each_step() and (
        notes.needs_review
        or notes.is_narrow
        or optimizers.is_unusual(optimizer)
        or not optimizers.has_safe_settings(optimizer)
    ):
        update.snapshot = snapshot_if_room(optimizer, to_host=False)


def tolerate_masks(side: SideChecks, optimizer: Any) -> None:
    """A parameter may start with infinities on purpose, as forbidden transitions do."""
    parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
    if not all_finite(read_scalars([side.parameter_norms(parameters)])[0]):
        for parameter in parameters:
            if is_bad(parameter):
                side.tolerate(parameter)


def check(side: SideChecks, update: Update) -> None:
    """On a device this is a second wait. Any later, and the script could have saved the bad weights."""
    optimizer = update.optimizer
    stepped = [p for p in parameters_of(optimizer) if p.grad is not None or p in optimizer.state]
    is_whole = update.notes.steps % _STEPS_BETWEEN_WHOLE_TABLES == 0 or side.watcher.is_thorough
    looked_at = []
    for parameter in stepped:
        tensors = [parameter, *(tensor for _, tensor in optimizers.state_tensors(optimizer, parameter))]
        looked_at += tensors if is_whole else _touched_rows(parameter, tensors)
    if not all_finite(read_scalars([side.parameter_norms(looked_at)])[0]):
        _raise_for_result(side, update, stepped)


def _touched_rows(parameter: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """With a sparse gradient, only the rows that it names. Otherwise the tensors as they are."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        return tensors
    rows = torch_compat.sparse_rows(parameter.grad)
    return [t.detach()[rows] if t.shape == parameter.shape and not t.is_sparse else t for t in tensors]


def _raise_for_result(side: SideChecks, update: Update, parameters: list[Tensor]) -> None:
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
        alarm = side.watcher.alarm(
            BadUpdate(parameter=parameter) if key is None else BadOptimizerState(parameter=parameter, key=key),
            tentative=not has_nan(tensor),
            optimizer=update.optimizer,
            closure=update.closure,
            engine=update.engine,
            can_skip=update.engine is None,
        )
        if update.snapshot is not None and not alarm.tape.is_inside_update:
            alarm.tape.overwritten += update.snapshot.values
    alarm = dataclasses.replace(alarm, snapshot=update.snapshot, weights="overwritten")
    if side.watcher.respond(alarm) is Answer.HARMLESS:
        for _, _, tensor in harmed:
            side.tolerate(tensor)


def _has_new_parameters(optimizer: Any) -> bool:
    is_stateful = bool(optimizer.state) or "eps" in optimizer.defaults
    return is_stateful and any(p.grad is not None and p not in optimizer.state for p in parameters_of(optimizer))
