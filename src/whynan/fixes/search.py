"""Try the proposals within a time limit, measure what each that works does to the results, and rank them."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from whynan.backend import free_memory
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.next_births import is_another_birth, is_spoiled_by_the_run, next_birth
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Budget, FoundFix, Proposal
from whynan.fixes.propose import guards
from whynan.fixes.propose.table import proposers_for
from whynan.fixes.trials import TrialResult, distance, run_trial
from whynan.records import Fix
from whynan.source.places import place_of
from whynan.support.loss_range import Usual
from whynan.support.own_errors import note_swallowed

_MOST_GUARDS = 4
# A guard that leaves the loss this many times the largest healthy one ranks below the other fixes.
_HIGH = 2.0


class _Tried(NamedTuple):
    proposal: Proposal
    finding: FoundFix

    @property
    def fix(self) -> Fix:
        return self.finding.fix


class FixSearch:
    """Tries each proposal on the failing step, and ranks them."""

    def __init__(self, diagnosis: Diagnosis, seconds: float) -> None:
        self._diagnosis, self._progress = diagnosis, diagnosis.capture.progress
        self._budget = Budget(seconds, time.monotonic() + seconds)
        self._deadline = self._budget.deadline
        self._narrow = diagnosis.half_type
        self._can_try = diagnosis.can_replay_alone
        # By family, or else by number.
        self._best: dict[object, _Tried] = {}
        self._proposed = 0
        # Of the proposers that raised.
        self.errors: list[Exception] = []

    def run(self) -> list[FoundFix]:
        for proposer in proposers_for(self._diagnosis.cause):
            try:
                for proposal in proposer(self._diagnosis, self._budget):
                    self._consider(proposal)
            except Exception as error:
                # What the others find stands without it.
                note_swallowed()
                free_memory.release(error)
                self.errors.append(error.with_traceback(None))
        ranked = sorted(self._compared(list(self._best.values())), key=self._rank)
        return [tried.finding for tried in ranked]

    def _consider(self, proposal: Proposal) -> None:
        self._proposed += 1
        self._progress.begin(f"trying fix {self._proposed}")
        key = proposal.family or self._proposed
        rival = self._best.get(key)
        if rival is not None and _is_sound(rival.fix):
            return
        tried = self._with_further_guards(proposal)
        if proposal.is_about_inputs and not proposal.edits and tried.fix.outcome == "not tried":
            return  # Neither a result nor a patch.
        if rival is None or _tier(tried.fix) < _tier(rival.fix):
            self._best[key] = tried

    def _compared(self, found: list[_Tried]) -> Iterator[_Tried]:
        """With nothing healthy to judge by, a guard is judged by the patch that gives the smallest loss."""
        patches = [tried.fix for tried in found if _is_sound(tried.fix) and tried.fix.edits]
        losses = [abs(fix.loss) for fix in patches if fix.loss is not None]
        least = Usual.of([min(losses)]) if losses else None
        for proposal, finding in found:
            fix = finding.fix
            is_guard = _is_sound(fix) and fix.effect == "hides"
            if is_guard and least and fix.loss and least.is_wild(fix.loss) and self._usual_loss is None:
                finding = _as_harmful(finding, phrase("wild beside another", number=fix.loss, usual=least.median))
            yield _Tried(proposal, finding)

    def _rank(self, tried: _Tried) -> tuple[int, ...]:
        proposal, fix = tried.proposal, tried.fix
        is_open = _is_sound(fix) or fix.outcome == "not tried"
        if proposal.is_at_origin and is_open and (fix.edits or self._narrow is None):
            return (0,)
        if not (is_open and fix.edits):
            return 2, _tier(fix), fix.effect != "cures"
        usual = self._usual_loss if fix.effect == "hides" else None
        is_high = fix.loss is not None and usual is not None and fix.loss > _HIGH * usual.largest
        return 1, is_high, not fix.verified, fix.effect != "cures", proposal.is_partial

    def _trial(self, change: Change) -> TrialResult:
        if not self._can_try:
            return TrialResult("not alone" if self._diagnosis.chain is not None else "no replay")
        if self._progress.is_hurried or time.monotonic() > self._deadline:
            return TrialResult("out of time")
        return run_trial(self._diagnosis, change, self._deadline)

    # These two are fixes, and also what the other fixes are measured against.

    @functools.cached_property
    def _in_float32(self) -> TrialResult:
        assert self._narrow is not None
        return self._trial(Change(precision=(self._narrow, torch.float32)))

    @functools.cached_property
    def _on_other_samples(self) -> TrialResult:
        culprits = self._diagnosis.culprits
        return (
            TrialResult("unfinished")
            if culprits is None or culprits.are_all
            else self._trial(Change(leave_out=culprits))
        )

    # On the first step there is no history, so the batch's other samples say what is usual.

    @functools.cached_property
    def _usual_loss(self) -> Usual | None:
        past = Usual.of(reading.loss for reading in self._diagnosis.details.readings)
        return past or Usual.of([self._on_other_samples.loss])

    @functools.cached_property
    def _usual_norm(self) -> Usual | None:
        past = Usual.of(reading.grad_norm for reading in self._diagnosis.details.readings)
        return past or Usual.of([self._on_other_samples.gradient_norm])

    def _with_further_guards(self, proposal: Proposal, guards_left: int = _MOST_GUARDS) -> _Tried:
        """If the change only moves the birth, say where to, and see whether a guard there as well is enough."""
        finding, outcome = self._try(proposal)
        change = proposal.change
        if change is None or outcome is None or outcome.outcome != "no help" or self._diagnosis.spike is not None:
            return _Tried(proposal, finding)
        later = next_birth(self._diagnosis, change, outcome, self._deadline)
        if later is not None and is_spoiled_by_the_run(self._diagnosis, later):
            return _Tried(proposal, proposal.untried().remarking(phrase("spoiled before")))
        if later is None or not is_another_birth(self._diagnosis, change, later):
            return _Tried(proposal, finding)
        may_add_guard = bool(change.rewrites) and guards_left > 1 and later.cause != "kernel"
        for further in guards.for_expression(later) if may_add_guard else ():
            is_fit = further.change is not None and guards.agrees_with(proposal, further)
            if is_fit and (both := guards.combined(proposal, further)).untried().fix.diff:
                tried = self._with_further_guards(both, guards_left - 1)
                if _is_sound(tried.fix):
                    return tried
        place = place_of(later.blame.where.site)
        remark = phrase("next birth", file=place.file, line=place.line, code=" ".join(place.expression.split()))
        return _Tried(proposal, finding.but(next_birth=place, edits=proposal.untried().fix.edits).remarking(remark))

    def _try(self, proposal: Proposal) -> tuple[FoundFix, TrialResult | None]:
        change, finding = proposal.change, proposal.untried()
        if change is None:
            return finding, None
        if change.precision is not None and change.precision[1] is torch.float32:
            outcome, is_reference = self._in_float32, True
        elif change.leave_out is not None:
            outcome, is_reference = self._on_other_samples, True
        else:
            outcome, is_reference = self._trial(change), False
        finding = finding.but(outcome=outcome.outcome, loss=outcome.loss)
        if outcome.outcome == "no help":
            return finding.but(diff="", place=None, edits=()).remarking(outcome.remark), outcome
        if outcome.kind == "unreached":
            # What is written there is not the call that ran, so the edit could be nonsense.
            return FoundFix(Fix(summary=""), phrase("unreached expression"), outcome.remark), outcome
        if not outcome.works:
            return finding.remarking(outcome.remark), outcome
        finding = finding.but(verified=True, effect=proposal.effect)
        if harm := self._harm(proposal, outcome):
            return _as_harmful(finding, harm), outcome
        return finding if is_reference else self._measured(finding, change, outcome), outcome

    @property
    def _run_loss(self) -> float:
        losses = self._diagnosis.capture.alarm.losses
        return sum(value for _, value in losses) if losses else math.nan

    def _harm(self, proposal: Proposal, outcome: TrialResult) -> Phrase | None:
        """Finite, but so far from the healthy steps that the update would wreck the weights."""
        loss, usual_loss, norm, usual_norm = outcome.loss, self._usual_loss, outcome.gradient_norm, self._usual_norm
        # A cure is not to blame for a hard batch, whose loss was just as large in the run.
        is_runs_own = proposal.effect == "cures" and math.isclose(loss or 0, self._run_loss, rel_tol=0.05)
        if loss is not None and usual_loss is not None and usual_loss.is_wild(loss) and not is_runs_own:
            return phrase("wild loss", number=loss, usual=usual_loss.median)
        if norm is not None and usual_norm is not None and usual_norm.is_wild(norm):
            return phrase("wild norm", number=norm, usual=usual_norm.median)
        return None

    def _measured(self, finding: FoundFix, change: Change, outcome: TrialResult) -> FoundFix:
        diagnosis = self._diagnosis
        has_others = diagnosis.culprits is not None and not diagnosis.culprits.are_all
        if self._narrow is not None and self._in_float32.works:
            name, reference = phrase("float32 run"), self._in_float32
        elif has_others and self._on_other_samples.works:
            name, reference = phrase("other samples"), self._on_other_samples
            outcome = self._trial(dataclasses.replace(change, leave_out=diagnosis.culprits))
        elif math.isfinite(self._run_loss) and diagnosis.spike is None:
            name, reference = phrase("the run"), TrialResult("works", loss=self._run_loss)
        else:
            return finding
        loss, gradients = distance(outcome, reference) if outcome.works else (None, None)
        if loss is None and gradients is None:
            return finding
        return finding.but(loss_change=loss, gradient_change=gradients)._replace(compared_with=name)


def _as_harmful(finding: FoundFix, harm: Phrase) -> FoundFix:
    return finding.but(is_harmful=True, effect="hides", edits=()).remarking(harm)


def _is_sound(fix: Fix) -> bool:
    return fix.verified and not fix.is_harmful


def _tier(fix: Fix) -> int:
    return 0 if _is_sound(fix) else 1 if fix.verified else 2 if fix.outcome == "no help" else 3
