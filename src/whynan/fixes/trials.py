"""Run the failing step once with a change, through backward and the update, and say what came of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from whynan.backend import free_memory, optimizers
from whynan.backend.optimizers import parameters_of
from whynan.backend.tensors import has_nan, has_storage, is_bad, read_scalars, squared_norms
from whynan.capture.alarms import Alarm
from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures, Spike
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.running_edits import EditRaised
from whynan.records import FixOutcome
from whynan.replay import experiments
from whynan.replay.replayer import Replayer
from whynan.replay.reproducer import Reproduction
from whynan.replay.result import ReplayResult
from whynan.replay.undo_mode import UndoMode
from whynan.support.excerpts import describe_error

_COMPARED_ELEMENTS = 1 << 23


TrialKind = Literal[
    "works", "bad loss", "bad gradient", "bad update", "not cured", "still crashes", "raised", "unfinished",
    "unreached", "out of time", "out of memory", "not alone", "no replay", "still spikes", "shifted rows",
    "edit raised",
]  # fmt: skip
_NO_HELP = {"bad loss", "bad gradient", "bad update", "not cured", "still spikes", "still crashes", "edit raised"}


@dataclass(frozen=True)
class TrialResult:
    """What came of one run of the step with a change."""

    kind: TrialKind
    loss: float | None = None
    # By the id of their parameter.
    gradients: dict[int, Tensor] = field(default_factory=dict)
    error: str = ""
    gradient_norm: float | None = None

    @property
    def works(self) -> bool:
        return self.kind == "works"

    @property
    def outcome(self) -> FixOutcome:
        if self.works:
            return "works"
        return "no help" if self.kind in _NO_HELP else "not tried"

    @property
    def remark(self) -> Phrase | None:
        return None if self.kind in ("works", "bad loss") else phrase("trial", ending=self.kind, error=self.error)


def run_trial(diagnosis: Diagnosis, change: Change, deadline: float, forward_only: bool = False) -> TrialResult:
    assert diagnosis.reproduction is not None
    hits = [interception.hits for interception in change.interceptions]
    try:
        trial = _run(diagnosis.reproduction, change, deadline, forward_only)
        if trial.kind == "bad gradient" and diagnosis.capture.alarm.scale is not None and change.scale != 1:
            change.scale = 1.0
            trial = _run(diagnosis.reproduction, change, deadline, forward_only)
    except TimeoutError:
        return TrialResult("out of time")
    except EditRaised as error:
        return TrialResult("edit raised", error=describe_error(error.__cause__ or error))
    except Exception as error:
        free_memory.release(error)
        return TrialResult(
            "out of memory" if free_memory.is_out_of_memory(error) else "raised", error=describe_error(error)
        )
    if trial.outcome == "no help" and change.has_picked_shifted_rows:
        return TrialResult("shifted rows")
    is_reached = all(
        interception.hits > before for interception, before in zip(change.interceptions, hits, strict=True)
    )
    return trial if is_reached or trial.kind == "edit raised" else TrialResult("unreached")


def _run(unfixed: Reproduction, change: Change, deadline: float, forward_only: bool) -> TrialResult:
    """The replay is made in the same way as the one that showed the fault."""
    alarm = unfixed.reproducer.capture.alarm
    symptom, undo_mode = alarm.symptom, UndoMode()
    undo_mode.deadline, undo_mode.poisons_empty = deadline, unfixed.reproducer.poisons_empty
    change.undo_mode, change.remade, change.severed = undo_mode, unfixed.remade, unfixed.severed
    replayer = Replayer(unfixed.reproducer.capture, undo_mode, change)
    losses = [slot for slot, _ in alarm.losses if slot is not None]
    needed = losses if symptom.slot is None else [*losses, symptom.slot]
    until = symptom.slot if forward_only and symptom.is_in_loss else None
    with replayer.playing(needed, until) as result:
        if mistakes := [error.__cause__ or error for _, error in result.errors if isinstance(error, EditRaised)]:
            return TrialResult("edit raised", error=describe_error(mistakes[0]))
        is_crash = symptom.is_crash
        if errors := [error for site, error in result.errors if is_crash or not unfixed.has_failed_at(site)]:
            # Another error is the trial's own: a cache from earlier calls may still hold the old dtype, say.
            is_same = is_crash and describe_error(errors[0]) in (describe_error(error) for _, error in unfixed.errors)
            return TrialResult("still crashes" if is_same else "raised", error=describe_error(errors[0]))
        if any(slot not in result.values for slot in needed):
            return TrialResult("unfinished")
        loss = experiments.total_loss(result, losses)
        if loss is not None and not math.isfinite(loss):
            return TrialResult("bad loss", loss)
        if until is not None:
            return TrialResult("works", loss)
        if result.bad_gradient() is not None:
            return TrialResult("bad gradient", loss)
        gradients = _gradients(result, replayer.pending_scale)
        squares = experiments.squared_gradient_norms(result, replayer.pending_scale)
        norm = math.sqrt(sum(square for _, square in squares)) if squares else None
        if isinstance(symptom, Spike) and not symptom.is_healthy(Figures(loss or 0, norm or 0)):
            return TrialResult("still spikes", loss, gradient_norm=norm)
        if _needs_update(alarm):
            replayer.update(unfixed.reproducer.with_step_hooks)
        if _has_bad_weights(alarm):
            return TrialResult("bad update", loss)
        if not symptom.is_cured(result):
            return TrialResult("not cured", loss)
        return TrialResult("works", loss, gradients, gradient_norm=norm)


def run_to_gradients(capture: Capture, change: Change, deadline: float) -> TrialResult:
    """For a step that was healthy."""
    undo_mode = change.undo_mode = UndoMode()
    undo_mode.deadline = deadline
    replayer = Replayer(capture, undo_mode, change)
    losses = [slot for slot, _ in capture.alarm.losses if slot is not None]
    try:
        with replayer.playing(losses) as result:
            if result.errors or any(slot not in result.values for slot in losses):
                return TrialResult("unfinished")
            loss = experiments.total_loss(result, losses)
            if not math.isfinite(loss or 0) or result.bad_gradient() is not None:
                return TrialResult("bad gradient", loss)
            return TrialResult("works", loss, _gradients(result, replayer.pending_scale))
    except Exception as error:
        if not (isinstance(error, TimeoutError) or free_memory.is_out_of_memory(error)):
            raise
        free_memory.release(error)
        return TrialResult("unfinished")


def _needs_update(alarm: Alarm) -> bool:
    """Undoing a step takes a copy of all weights and state, and a foreign optimizer may hide more state."""
    optimizer = alarm.optimizer
    if optimizer is None or alarm.is_after_update:
        return optimizer is not None
    squared_norm = sum(read_scalars([squared_norms(optimizers.gradients_of(optimizer))])[0])
    is_safe = optimizers.is_trusted(optimizer) and squared_norm < optimizers.SAFE_SQUARED_NORM
    is_narrow = any(parameter.dtype not in optimizers.WIDE_TYPES for parameter in parameters_of(optimizer))
    return not optimizers.is_foreign(optimizer) and (is_narrow or not is_safe)


def _gradients(result: ReplayResult, scale: float) -> dict[int, Tensor]:
    """On the host. Of a large model, the same evenly spaced elements in every trial."""
    found = {
        id(p): p.grad for p in result.sandbox.parameters if p.is_leaf and p.grad is not None and has_storage(p.grad)
    }
    # Odd, so that it does not follow the columns of a matrix.
    spacing = sum(parameter.numel() for parameter in result.sandbox.parameters) // _COMPARED_ELEMENTS | 1
    return {
        key: g.detach().reshape(-1)[::spacing].to("cpu", torch.complex64 if g.is_complex() else torch.float32) / scale
        for key, g in found.items()
    }


def _has_bad_weights(alarm: Alarm) -> bool:
    """An infinity may be a mask that was there before, unless the fault is the update's."""
    stepped = [] if alarm.optimizer is None else [p for p in parameters_of(alarm.optimizer) if p.grad is not None]
    state = [tensor for p in stepped for _, tensor in optimizers.state_tensors(alarm.optimizer, p)]
    return any(map(is_bad if alarm.is_after_update else has_nan, stepped + state))


def distance(outcome: TrialResult, reference: TrialResult) -> tuple[float | None, float | None]:
    """How far the loss and the gradients lie from the reference's, as shares of its size."""
    loss = None
    if outcome.loss is not None and reference.loss is not None and math.isfinite(reference.loss):
        loss = _share(abs(outcome.loss - reference.loss), abs(reference.loss))
    pairs = [(outcome.gradients[key], value) for key, value in reference.gradients.items() if key in outcome.gradients]
    if not pairs:
        return loss, None
    apart = math.hypot(*(float(torch.linalg.vector_norm(mine - theirs)) for mine, theirs in pairs))
    return loss, _share(apart, math.hypot(*(float(torch.linalg.vector_norm(theirs)) for _, theirs in pairs)))


def _share(part: float, whole: float) -> float:
    if part == 0:
        return 0.0
    return part / whole if whole else math.inf
