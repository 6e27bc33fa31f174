"""The healthy batches that are at hand: the step before the fault, and the failing batch's other samples."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from whynan.backend.structures import slots_in
from whynan.backend.tensors import has_storage
from whynan.capture import calls
from whynan.capture.capture import Capture
from whynan.capture.spikes import Figures, PastStep
from whynan.capture.symptoms import BadLoss
from whynan.capture.tape import Entry
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.spikes.steps import on_present_weights
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.running_edits import Intercepted, Interception
from whynan.fixes.trials import TrialResult, distance, run_to_gradients, run_trial
from whynan.support.sites import Site


class Comparison(NamedTuple):
    """How far a change moves healthy results, as shares of their size."""

    loss: float | None
    gradients: float | None
    reference: Phrase

    @property
    def largest(self) -> float:
        return max(self.loss or 0.0, self.gradients or 0.0)


class HealthySteps:
    """Runs them with and without a change."""

    def __init__(self, diagnosis: Diagnosis, deadline: float) -> None:
        self._diagnosis, self._deadline = diagnosis, deadline

    @functools.cached_property
    def on_other_samples(self) -> TrialResult:
        culprits = self._diagnosis.culprits
        if culprits is None or culprits.are_all or not self._diagnosis.can_replay_alone:
            return TrialResult("unfinished")
        return run_trial(self._diagnosis, Change(leave_out=culprits), self._deadline)

    @functools.cached_property
    def _previous(self) -> Capture | None:
        """The last step that reached backward, to be run on the present weights."""
        diagnosis = self._diagnosis
        alarm = diagnosis.capture.alarm
        earlier = alarm.tapes[: alarm.tapes.index(alarm.tape)]
        last = max((at for at, tape in enumerate(earlier) if tape.passes), default=None)
        if last is None or not diagnosis.can_replay_alone or alarm.has_lost_weights:
            return None
        entries = map(Entry._make, earlier[last].entries)
        losses = [(slot, 0.0) for entry in entries if entry.kind == calls.BACKWARD for slot in slots_in(entry.args)[:1]]
        past = PastStep(earlier[last].step, earlier[: last + 1], losses, Figures())
        capture = on_present_weights(diagnosis.capture, past)
        return dataclasses.replace(capture, alarm=dataclasses.replace(capture.alarm, symptom=BadLoss(), snapshot=None))

    def _on_previous(self, change: Change) -> TrialResult:
        if self._previous is None:
            return TrialResult("unfinished")
        return run_to_gradients(self._previous, change, self._deadline)

    @functools.cached_property
    def _previous_unchanged(self) -> TrialResult:
        return self._on_previous(Change())

    def compare(self, interceptions: tuple[Interception, ...]) -> Comparison | None:
        """The larger of the two differences. None if no healthy batch reached the changed code."""
        found = []
        for reference, name, run in (
            (self._previous_unchanged, phrase("previous batch"), self._on_previous),
            (self.on_other_samples, phrase("other samples"), self._without_culprits),
        ):
            hits = sum(interception.hits for interception in interceptions)
            outcome = run(Change(interceptions=interceptions)) if reference.works else reference
            if not reference.works or hits == sum(interception.hits for interception in interceptions):
                continue
            if outcome.works:
                found.append(Comparison(*distance(outcome, reference), name))
            elif outcome.outcome == "no help":
                found.append(Comparison(math.inf, None, name))
        measured = [each for each in found if each.loss is not None or each.gradients is not None]
        return max(measured, key=lambda each: each.largest, default=None)

    def _without_culprits(self, change: Change) -> TrialResult:
        change.leave_out = self._diagnosis.culprits
        return run_trial(self._diagnosis, change, self._deadline)

    def earlier_operands(self, site: Site, name: str, position: int) -> list[Tensor]:
        """What the call at `site` was given in the step before."""
        keeper = _OperandKeeper(site, name, position)
        self._on_previous(Change(interceptions=(keeper,)))
        return keeper.operands


class _OperandKeeper(Interception):
    _MOST = 16

    def __init__(self, site: Site, name: str, position: int) -> None:
        self._site, self._name, self._position = site, name, position
        self.operands: list[Tensor] = []

    def intercept(self, call: Intercepted, run: Callable[[], Any]) -> Any:
        if call.name == self._name and len(self.operands) < self._MOST and call.site() == self._site:
            given = call.operands()[self._position : self._position + 1]
            self.operands += (
                operand.detach() for operand in given if isinstance(operand, Tensor) and has_storage(operand)
            )
        return run()
