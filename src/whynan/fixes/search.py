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
from whynan.fixes.next_births import is_spoiled_by_the_run, next_birth
from whynan.fixes.proposals import Proposal
from whynan.fixes.propose import bad_items, guards, precision, settings, tensors, training
from whynan.fixes.propose.float32_set import Float32Search
from whynan.fixes.trials import TrialResult, distance, run_trial
from whynan.records import Fix
from whynan.source.places import place_of
from whynan.support.loss_range import Usual
from whynan.support.numbers import number

_MOST_GUARDS = 4
# A guard that leaves the loss this many times the largest healthy one ranks below the other fixes.
_HIGH = 2.0
# The share of the time for fixes that may go to searching the dataset.
_SEARCH_SHARE = 0.5


class _Tried(NamedTuple):
    proposal: Proposal
    fix: Fix


class FixSearch:
    """Tries each proposal on the failing step, and ranks them."""

    def __init__(self, diagnosis: Diagnosis, seconds: float) -> None:
        self._diagnosis, self._progress = diagnosis, diagnosis.capture.progress
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._narrow = diagnosis.half_type
        self._can_try = diagnosis.can_replay_alone

    def run(self) -> tuple[Fix, ...]:
        best: dict[object, _Tried] = {}
        for position, proposal in enumerate(self._proposals(), 1):
            self._progress.begin(f"trying fix {position}")
            key = proposal.family or position
            if key not in best or not _is_sound(best[key].fix):
                tried = self._with_further_guards(proposal)
                if proposal.is_about_inputs and not proposal.edits and tried.fix.outcome == "not tried":
                    continue  # Neither a result nor a patch.
                if key not in best or _tier(tried.fix) < _tier(best[key].fix):
                    best[key] = tried
        return tuple(dict.fromkeys(tried.fix for tried in sorted(self._compared(list(best.values())), key=self._rank)))

    def _compared(self, found: list[_Tried]) -> Iterator[_Tried]:
        """With nothing healthy to judge by, a guard is judged by the patch that gives the smallest loss."""
        losses = [abs(fix.loss) for _, fix in found if _is_sound(fix) and fix.edits and fix.loss is not None]
        least = Usual.of([min(losses)]) if losses else None
        for proposal, fix in found:
            is_guard = _is_sound(fix) and fix.effect == "hides"
            if is_guard and least and fix.loss and least.is_wild(fix.loss) and self._usual_loss is None:
                harm = f"finite, but the loss is {number(fix.loss)}, where another fix gives {number(least.median)}"
                fix = _as_harmful(fix, harm)
            yield _Tried(proposal, fix)

    def _proposals(self) -> Iterator[Proposal]:
        """In the order in which they are tried, and in which equally good ones rank."""
        diagnosis = self._diagnosis
        if diagnosis.spike is not None:
            yield from training.for_updates(diagnosis)
            yield from guards.for_amplifier(diagnosis)
            yield from self._without_items()
            return
        # In half precision these cost the user least, unless a framework's one setting deals with a huge input.
        is_setting_better = diagnosis.autocast_framework is not None and precision.is_input_too_large(diagnosis)
        yield from () if is_setting_better else self._float32_modules()
        is_in_data = diagnosis.cause == "bad-input"
        yield from () if is_in_data else tensors.for_state(diagnosis)
        yield from settings.for_modules(diagnosis)
        yield from settings.for_optimizer(diagnosis)
        yield from training.for_updates(diagnosis)
        yield from guards.for_expression(diagnosis)
        yield from guards.for_term(diagnosis)
        yield from precision.wider_dtypes(diagnosis)
        yield from self._float32_modules() if is_setting_better else ()
        yield from self._without_items()
        yield from tensors.for_state(diagnosis) if is_in_data else ()
        yield from settings.for_kernel(diagnosis)

    def _without_items(self) -> Iterator[Proposal]:
        self._progress.begin("searching the dataset for more such items")
        deadline = min(self._deadline, time.monotonic() + _SEARCH_SHARE * self._seconds)
        return bad_items.for_samples(self._diagnosis, deadline)

    def _rank(self, tried: _Tried) -> tuple[int, ...]:
        proposal, fix = tried
        is_open = _is_sound(fix) or fix.outcome == "not tried"
        if proposal.is_at_origin and is_open and (fix.edits or self._narrow is None):
            return (0,)
        if not (is_open and fix.edits):
            return 2, _tier(fix), fix.effect != "cures"
        usual = self._usual_loss if fix.effect == "hides" else None
        is_high = fix.loss is not None and usual is not None and fix.loss > _HIGH * usual.largest
        return 1, is_high, not fix.verified, fix.effect != "cures", proposal.is_partial

    def _float32_modules(self) -> list[Proposal]:
        narrow = self._narrow
        if not self._can_try or narrow is None or self._diagnosis.cause not in ("overflow", "underflow", "kernel"):
            return []
        self._progress.begin("looking for the modules that need float32")
        try:
            found = Float32Search(self._diagnosis, narrow, self._deadline).search()
        except Exception as error:
            if not (isinstance(error, TimeoutError) or free_memory.is_out_of_memory(error)):
                raise
            free_memory.release(error)
            return [Proposal("float32 for a few modules only", None, remark="the search ran out of time or memory")]
        return [] if found is None else [found]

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
        fix, outcome = self._try(proposal)
        change = proposal.change
        if change is None or outcome is None or outcome.outcome != "no help" or self._diagnosis.spike is not None:
            return _Tried(proposal, fix)
        later = next_birth(self._diagnosis, change, outcome, self._deadline)
        if later is not None and is_spoiled_by_the_run(self._diagnosis, later):
            remark = "the step also reads a value that was bad before it began"
            return _Tried(proposal, dataclasses.replace(proposal.untried(), remark=remark, code=""))
        guarded = [self._diagnosis.blame.where.site, *(rewrite.script.site for rewrite in change.rewrites)]
        if later is None or later.chain is None or later.blame.where.site in (None, *guarded):
            return _Tried(proposal, fix)
        if later.blame.birth is None and later.blame.arrived is None:
            return _Tried(proposal, fix)
        nearest = [link.point.op.where for link in later.chain.links[-2:]]
        is_born_twice = None not in (self._diagnosis.blame.birth, later.blame.birth)
        if is_born_twice and any(where.site == guarded[0] and not where.node for where in nearest):
            return _Tried(proposal, fix)
        for further in guards.for_expression(later) if change.rewrites and guards_left > 1 else ():
            is_fit = further.change is not None and guards.agrees_with(proposal, further)
            if is_fit and (both := guards.combined(proposal, further)).untried().diff:
                tried = self._with_further_guards(both, guards_left - 1)
                if _is_sound(tried.fix):
                    return tried
        place = place_of(later.blame.where.site)
        remark = f"the next birth is at {place.file}:{place.line}, in `{' '.join(place.expression.split())}`"
        return _Tried(
            proposal, dataclasses.replace(fix, next_birth=place, remark=remark, edits=proposal.untried().edits)
        )

    def _try(self, proposal: Proposal) -> tuple[Fix, TrialResult | None]:
        change, fix = proposal.change, proposal.untried()
        if change is None:
            return dataclasses.replace(fix, code=""), None
        is_float32 = change.precision is not None and change.precision[1] is torch.float32
        is_reference = is_float32 or change.leave_out is not None
        outcome = self._in_float32 if is_float32 else self._on_other_samples if is_reference else self._trial(change)
        fix = dataclasses.replace(fix, outcome=outcome.outcome, loss=outcome.loss)
        if outcome.outcome == "no help":
            return dataclasses.replace(fix, remark=outcome.remark, code="", diff="", edit=None, edits=()), outcome
        if outcome.kind == "unreached":
            # What is written there is not the call that ran, so the edit could be nonsense.
            return Fix(summary="a change to that expression", remark=outcome.remark), outcome
        if not outcome.works:
            return dataclasses.replace(fix, remark=outcome.remark, code=""), outcome
        fix = dataclasses.replace(fix, verified=True, effect=proposal.effect)
        if harm := self._harm(proposal, outcome):
            return _as_harmful(fix, harm), outcome
        return fix if is_reference else self._measured(fix, change, outcome), outcome

    @property
    def _run_loss(self) -> float:
        losses = self._diagnosis.capture.alarm.losses
        return sum(value for _, value in losses) if losses else math.nan

    def _harm(self, proposal: Proposal, outcome: TrialResult) -> str:
        """Finite, but so far from the healthy steps that the update would wreck the weights."""
        figures = ("loss", outcome.loss, self._usual_loss), ("gradient norm", outcome.gradient_norm, self._usual_norm)
        # A cure is not to blame for a hard batch, whose loss was just as large in the run.
        is_runs_own = proposal.effect == "cures" and math.isclose(outcome.loss or 0, self._run_loss, rel_tol=0.05)
        for name, value, usual in figures[is_runs_own:]:
            if value is not None and usual is not None and usual.is_wild(value):
                return f"finite, but the {name} is {number(value)}, where about {number(usual.median)} is usual"
        return ""

    def _measured(self, fix: Fix, change: Change, outcome: TrialResult) -> Fix:
        diagnosis = self._diagnosis
        has_others = diagnosis.culprits is not None and not diagnosis.culprits.are_all
        if self._narrow is not None and self._in_float32.works:
            name, reference = "a float32 run", self._in_float32
        elif has_others and self._on_other_samples.works:
            name, reference = "the unfixed run, on the other samples", self._on_other_samples
            outcome = self._trial(dataclasses.replace(change, leave_out=diagnosis.culprits))
        elif math.isfinite(self._run_loss) and diagnosis.spike is None:
            name, reference = "the run", TrialResult("works", loss=self._run_loss)
        else:
            return fix
        loss, gradients = distance(outcome, reference) if outcome.works else (None, None)
        if loss is None and gradients is None:
            return fix
        return dataclasses.replace(fix, loss_change=loss, gradient_change=gradients, compared_with=name)


def _as_harmful(fix: Fix, harm: str) -> Fix:
    return dataclasses.replace(fix, is_harmful=True, effect="hides", remark=harm, edits=())


def _is_sound(fix: Fix) -> bool:
    return fix.verified and not fix.is_harmful


def _tier(fix: Fix) -> int:
    return 0 if _is_sound(fix) else 1 if fix.verified else 2 if fix.outcome == "no help" else 3
