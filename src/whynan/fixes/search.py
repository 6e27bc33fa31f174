"""Try the proposals within a time limit, judge each by the healthy steps, and rank them."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from whynan.backend import free_memory
from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.change import Change
from whynan.fixes.healthy import HealthySteps
from whynan.fixes.next_births import is_another_birth, is_spoiled_by_the_run, next_birth
from whynan.fixes.phrases import Phrase, joined, phrase
from whynan.fixes.proposals import FoundFix, Proposal, Situation
from whynan.fixes.propose import expressions, upstream
from whynan.fixes.propose.table import proposers_for
from whynan.fixes.trials import TrialResult, run_trial
from whynan.records import Fix
from whynan.source.places import place_of
from whynan.source.settings.project import Project
from whynan.support.loss_range import ROUNDING, ROUNDING_IN_HALF, Usual
from whynan.support.own_errors import note_swallowed
from whynan.support.sites import Site

_MOST_GUARDS = 6
# A guard that leaves the loss this many times the largest healthy one ranks below the other fixes.
_HIGH = 2.0
# If more of the data than this fails, its case is not a degenerate one.
_MUCH_OF_THE_DATA = 1 / 3


class _Tried(NamedTuple):
    proposal: Proposal
    found: FoundFix

    @property
    def fix(self) -> Fix:
        return self.found.fix


class FixSearch:
    """Tries each proposal on the failing step, and ranks them."""

    def __init__(self, diagnosis: Diagnosis, seconds: float) -> None:
        self._diagnosis, self._progress = diagnosis, diagnosis.capture.progress
        self._deadline = time.monotonic() + seconds
        self._healthy = HealthySteps(diagnosis, self._deadline)
        project = Project([diagnosis.capture.alarm.site, *diagnosis.blame.where.stack])
        self._situation = Situation(diagnosis, self._healthy, project, seconds, self._deadline)
        # By family, or else by number.
        self._best: dict[object, _Tried] = {}
        self._proposed = 0
        # Several proposals may rest on one experiment.
        self._outcomes: list[tuple[Change, TrialResult]] = []
        # Later births that no guard got past, which every other guard before them would only lead to again.
        self._dead_ends: set[Site | None] = set()
        self._harmful_trials = 0
        # Of the proposers that raised.
        self.errors: list[Exception] = []

    def run(self) -> list[FoundFix]:
        for proposer in proposers_for(self._diagnosis.cause):
            try:
                for proposal in proposer(self._situation):
                    self._consider(proposal)
            except Exception as error:
                # What the others find stands without it.
                note_swallowed()
                free_memory.release(error)
                self.errors.append(error.with_traceback(None))
        found = self._unless_much_data_fails(list(self._compared(list(self._best.values()))))
        return [tried.found for tried in sorted(found, key=self._rank)]

    def _consider(self, proposal: Proposal) -> None:
        self._proposed += 1
        self._progress.begin(f"trying fix {self._proposed}")
        key = proposal.family or self._proposed
        rival = self._best.get(key)
        if rival is not None and self._is_good(rival):
            return
        tried = self._with_further_guards(proposal)
        if proposal.advice_instead is not None and tried.fix.outcome == "not tried":
            advice = dataclasses.replace(proposal, summary=proposal.advice_instead)
            tried = _Tried(advice, advice.untried())
        if tried.proposal.parts and _is_sound(tried.fix):
            tried = self._without_needless_guards(tried)
        if rival is None or _tier(tried.fix) < _tier(rival.fix) or self._is_good(tried):
            self._best[key] = tried

    def _is_good(self, tried: _Tried) -> bool:
        return _is_sound(tried.fix) and not self._leaves_loss_high(tried)

    def _leaves_loss_high(self, tried: _Tried) -> bool:
        usual = None if tried.proposal.effect == "cures" else self._usual_loss
        return tried.fix.loss is not None and usual is not None and tried.fix.loss > _HIGH * usual.largest

    def _compared(self, found: list[_Tried]) -> Iterator[_Tried]:
        """With nothing healthy to judge by, a guard is judged by the patch that gives the smallest loss."""
        patches = [tried.fix for tried in found if _is_sound(tried.fix) and tried.fix.edits]
        losses = [abs(fix.loss) for fix in patches if fix.loss is not None]
        least = Usual.of([min(losses)]) if losses else None
        for proposal, each in found:
            loss, is_guard = each.fix.loss, _is_sound(each.fix) and proposal.effect != "cures"
            if is_guard and least and loss and least.is_wild(loss) and self._usual_loss is None:
                each = _as_harmful(each, phrase("wild beside another", number=loss, usual=least.median))
            yield _Tried(proposal, each)

    def _unless_much_data_fails(self, found: list[_Tried]) -> list[_Tried]:
        """A value that is wrong for much of the data is a mistake upstream, which a guard would hide."""
        # Behind a second birth every item would fail, through no fault of its own.
        searches = (tried for tried in found if tried.fix.next_birth is None)
        search = next((tried for tried in searches if tried.proposal.failing_share > _MUCH_OF_THE_DATA), None)
        others = [tried for tried in found if not (tried.proposal.effect == "guards" and tried.fix.is_patch)]
        if search is None or len(others) == len(found) or self._diagnosis.blame.where.phase == "backward":
            return found
        advice = upstream.no_guard(self._diagnosis, search.proposal.remark)
        return [_Tried(advice, advice.untried()), *(tried for tried in others if tried is not search)]

    def _rank(self, tried: _Tried) -> tuple[int, ...]:
        proposal, fix = tried.proposal, tried.fix
        is_open = _is_sound(fix) or (fix.outcome == "not tried" and not fix.is_harmful)
        if proposal.is_at_origin and is_open and (fix.is_patch or self._diagnosis.half_type is None):
            return (0,)
        if not (is_open and fix.is_patch):
            return 2, _tier(fix), proposal.effect == "hides"
        is_high = self._leaves_loss_high(tried)
        evidence = 0 if fix.verified else 1 if fix.helped else 2
        size = -1 if proposal.is_switch else _changed_characters(fix)
        return 1, is_high, proposal.effect == "hides", evidence, proposal.effect != "cures", size

    @property
    def _is_out_of_time(self) -> bool:
        return self._progress.is_hurried or time.monotonic() > self._deadline

    def _trial(self, change: Change) -> TrialResult:
        if not self._diagnosis.can_replay_alone:
            return TrialResult("not alone" if self._diagnosis.chain is not None else "no replay")
        if self._is_out_of_time:
            return TrialResult("out of time")
        if change.leave_out is not None:
            return self._healthy.on_other_samples
        known = next((outcome for other, outcome in self._outcomes if other is change), None)
        if known is None:
            known = dataclasses.replace(run_trial(self._diagnosis, change, self._deadline), gradients={})
            self._outcomes.append((change, known))
        return known

    # On the first step there is no history, so the batch's other samples say what is usual.

    @functools.cached_property
    def _usual_loss(self) -> Usual | None:
        past = Usual.of(reading.loss for reading in self._diagnosis.details.readings)
        return past or Usual.of([self._healthy.on_other_samples.loss])

    @functools.cached_property
    def _usual_norm(self) -> Usual | None:
        past = Usual.of(reading.grad_norm for reading in self._diagnosis.details.readings)
        return past or Usual.of([self._healthy.on_other_samples.gradient_norm])

    def _with_further_guards(self, proposal: Proposal) -> _Tried:
        """If the change only moves the birth, say where to, and see whether a guard there as well is enough."""
        change = Change(interceptions=proposal.running) if proposal.running else proposal.experiment
        if change is None:
            return _Tried(proposal, proposal.untried())
        outcome = self._trial(change)
        found = self._judged(proposal, outcome)
        self._harmful_trials += found.fix.is_harmful
        if outcome.outcome != "no help" or outcome.kind == "edit raised" or self._diagnosis.spike is not None:
            return _Tried(proposal, found)
        later = next_birth(self._diagnosis, change, outcome, self._deadline)
        if later is not None and is_spoiled_by_the_run(self._diagnosis, later):
            return _Tried(proposal, proposal.untried().remarking(phrase("spoiled before")))
        if later is None or not is_another_birth(self._diagnosis, proposal.running, later):
            return _Tried(proposal, found)
        if (longer := self._guarding_too(proposal, later)) is not None:
            return longer
        place, untried = place_of(later.blame.where.site), proposal.untried().fix
        remark = phrase("next birth", file=place.file, line=place.line, code=" ".join(place.expression.split()))
        found = found.but(next_birth=place, edits=untried.edits, arguments=untried.arguments)
        return _Tried(proposal, found.remarking(remark))

    def _guarding_too(self, proposal: Proposal, later: Diagnosis) -> _Tried | None:
        """If time runs out, the guards so far are kept untried, for a check to go on from."""
        site, harmful_before = later.blame.where.site, self._harmful_trials
        if not 0 < len(proposal.running) < _MOST_GUARDS or later.cause == "kernel" or site in self._dead_ends:
            return None
        if any(tried.proposal.parts and self._is_good(tried) for tried in self._best.values()):
            return None  # The same row of guards with another at its head would take as long again.
        for further in expressions.for_birth(self._situation._replace(diagnosis=later)):
            both = expressions.combined([*(proposal.parts or [proposal]), further])
            if both is not None and both.untried().fix.diff:
                tried = self._with_further_guards(both)
                if _is_sound(tried.fix) or (tried.fix.outcome == "not tried" and self._is_out_of_time):
                    return tried
        # Whether a guard does harm can depend on the values that the ones before it hand on.
        if self._harmful_trials == harmful_before:
            self._dead_ends.add(site)
        return None

    def _without_needless_guards(self, tried: _Tried) -> _Tried:
        """A later guard can do an earlier one's work too, as one under a root does for a division by that root."""
        for part in tried.proposal.parts[:-1]:
            fewer = expressions.combined([other for other in tried.proposal.parts if other is not part])
            assert fewer is not None
            outcome = self._trial(Change(interceptions=fewer.running))
            if outcome.outcome == "not tried":
                return _Tried(tried.proposal, tried.found.remarking(phrase("one behind another")))
            shorter = _Tried(fewer, self._judged(fewer, outcome))
            if self._is_good(shorter):
                tried = shorter
        return tried

    def _judged(self, proposal: Proposal, outcome: TrialResult) -> FoundFix:
        found = proposal.untried().but(loss=outcome.loss)
        if outcome.outcome == "no help":
            return found.but(outcome="no help", diff="", place=None, edits=(), arguments=()).remarking(outcome.remark)
        if outcome.kind == "unreached":
            # What is written there is not the call that ran, so the edit could be nonsense.
            return FoundFix(Fix(summary=""), phrase("unreached expression"), outcome.remark)
        if not outcome.works:
            return found.remarking(joined(outcome.remark, proposal.remark) if proposal.items else outcome.remark)
        if proposal.running:
            found = found.but(outcome="works", verified=True, effect=proposal.effect)
        else:
            found = found.but(helped=True, effect="hides" if proposal.effect == "hides" else None)
        if harm := self._harm(proposal, outcome):
            return _as_harmful(found, harm)
        return self._on_healthy_batches(proposal, found) if proposal.running and proposal.is_patch else found

    def _harm(self, proposal: Proposal, outcome: TrialResult) -> Phrase | None:
        """Finite, but so far from the healthy steps that the update would wreck the weights."""
        loss, usual_loss, norm, usual_norm = outcome.loss, self._usual_loss, outcome.gradient_norm, self._usual_norm
        # A cure is not to blame for a hard batch, whose loss was just as large in the run.
        in_run = sum(value for _, value in self._diagnosis.capture.alarm.losses)
        is_runs_own = proposal.effect == "cures" and math.isclose(loss or 0, in_run, rel_tol=0.05)
        if loss is not None and usual_loss is not None and usual_loss.is_wild(loss) and not is_runs_own:
            return phrase("wild loss", number=loss, usual=usual_loss.median)
        if norm is not None and usual_norm is not None and usual_norm.is_wild(norm):
            return phrase("wild norm", number=norm, usual=usual_norm.median)
        return None

    def _on_healthy_batches(self, proposal: Proposal, found: FoundFix) -> FoundFix:
        comparison = self._healthy.compare(proposal.running)
        if comparison is None:
            return found
        found = found.but(loss_change=comparison.loss, gradient_change=comparison.gradients)
        found = found._replace(compared_with=comparison.reference)
        rounding = ROUNDING if self._diagnosis.half_type is None else ROUNDING_IN_HALF
        if comparison.largest <= rounding:
            return found
        # A stable form may move a result that was poorly rounded. The guards beside it may not.
        guards = tuple(edit for part in proposal.parts if part.reach == "nothing" for edit in part.running)
        alone = self._healthy.compare(guards) if guards and proposal.reach != "nothing" else None
        if proposal.reach == "nothing" or (alone is not None and alone.largest > rounding):
            return _as_harmful(found, phrase("changes healthy"))
        return found


def _as_harmful(found: FoundFix, harm: Phrase) -> FoundFix:
    return found.but(is_harmful=True, effect=None, edits=(), arguments=()).remarking(harm)


def _is_sound(fix: Fix) -> bool:
    return (fix.verified or fix.helped) and not fix.is_harmful


def _tier(fix: Fix) -> int:
    if fix.verified or fix.helped:
        return 1 if fix.is_harmful else 0
    return 2 if fix.outcome == "no help" else 3


def _changed_characters(fix: Fix) -> int:
    """How much a reader has to check, in steps of a few words."""
    total = 0
    for edit in fix.edits:
        kept = difflib.SequenceMatcher(None, edit.old, edit.new, autojunk=False).get_matching_blocks()
        total += len(edit.new) - sum(block.size for block in kept)
    return total // 16
