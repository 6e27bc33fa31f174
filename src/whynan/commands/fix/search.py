"""Look for a patch that heals the whole run: try each candidate, and add the fix of any fault that shows behind it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whynan.commands.fix.run import CheckedRun, Checker
from whynan.launch.rehearsals import say_where_log_is
from whynan.records import Fix, Reading, Report
from whynan.report import outline
from whynan.source.patch import Patch
from whynan.support import loss_range
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import plural

_MOST_RUNS, _MOST_FIXES = 12, 6
# Of a fault that showed behind a fix, only the best few fixes are tried, so that the next candidate gets its turn.
_FURTHER_CANDIDATES = 2


class Healed(NamedTuple):
    """A patch that passed, the fixes in it, and its run."""

    patch: Patch
    fixes: tuple[Fix, ...]
    run: CheckedRun


def candidates(report: Report) -> list[Fix]:
    """The fixes that can be written as a patch, best first."""
    return [fix for fix in report.fixes if fix.edits and not fix.is_harmful]


class Healer:
    """A search with a limit on the number of runs. It says what it tries as it goes."""

    def __init__(self, report: Report, checker: Checker, unchanged: Patch, steps: int, fix_seconds: float) -> None:
        self._report, self._checker, self._unchanged = report, checker, unchanged
        self._steps, self._fix_seconds = steps, fix_seconds
        self._runs = 0
        # The job fails on the fence with or without a patch.
        self.is_undecided = False

    def heal(self) -> Healed | None:
        return next(self._healed(self._unchanged, (), self._report, self._report.symptom.step), None)

    def _healed(self, base: Patch, earlier: tuple[Fix, ...], fault: Report, failing_step: int) -> Iterator[Healed]:
        ranked = candidates(fault)[: _FURTHER_CANDIDATES if earlier else None]
        for position, fix in enumerate(ranked):
            if self._runs >= _MOST_RUNS:
                return
            self._runs += 1
            patch, fixes = base.with_edits(fix.edits), (*earlier, fix)
            say(f"{'adding' if earlier else 'trying'} {printable(outline.fix_title(fix))}")
            if fix.verified:
                say(f"  on the failing step: {printable(outline.fix_remark(fix), 600)}")
            run = self._checker.run(patch, failing_step + self._steps, self._fix_seconds)
            complaint = self._complaint(run, fixes, failing_step)
            if not complaint:
                yield Healed(patch, fixes, run)
                return
            say(f"  no: {printable(complaint, 300)}")
            say_where_log_is(run.log, "  ")
            if run.log.refusals and run.failure and run.fault is None and self._unpatched.fault is None:
                self.is_undecided, self._runs = True, _MOST_RUNS
            # The next candidate may be a stronger dose of this one, as a still lower rate is.
            has_successor = any(_same_places(fix, later) for later in ranked[position + 1 :])
            if run.fault is None or len(fixes) >= _MOST_FIXES or (has_successor and not fix.verified):
                continue
            if self._is_progress(fix, fault, run):
                yield from self._healed(patch, fixes, run.fault, max(failing_step, run.fault.symptom.step))

    def _complaint(self, run: CheckedRun, fixes: Sequence[Fix], failing_step: int) -> str:
        if run.unused and not run.failure:
            return f"the job never read the patched {run.unused[0].name}"
        if run.fault is not None:
            birth = run.fault.birth
            return f"{outline.headline(run.fault)}{f', in `{birth.expression}`' if birth.expression else ''}"
        if run.failure:
            return run.failure
        if not run.was_watched:
            return "no process of the job was watched"
        if complaint := self._loss_complaint(run, fixes[0]):
            return complaint
        if not self._starts_alike(run) and (self._report.step or not fixes[0].verified):
            if self._unpatched.fault is None:
                return "the fault does not recur without the patch either, so this run shows nothing"
            # A job that resumes from a checkpoint now meets the fault sooner.
            failing_step += self._unpatched.fault.symptom.step - self._report.symptom.step
        # Leaving items out shortens an epoch, so the failing step's number need not be reached.
        if 2 * run.steps < failing_step:
            return f"the job ended after {plural(run.steps, 'step')}, long before the step that failed"
        return ""

    def _loss_complaint(self, run: CheckedRun, fix: Fix) -> str:
        own, usual = matching_readings(self._report, run), loss_range.Usual.of(r.loss for r in self._report.history)
        if usual is not None and fix.effect == "cures" and fix.loss is not None:
            usual = usual._replace(largest=max(usual.largest, abs(fix.loss)))  # The failing batch may be a hard one.
        complaints = (loss_range.complaint(each, usual if each is own else None) for each in run.readings.values())
        return next(filter(None, complaints), "")

    def _is_progress(self, fix: Fix, fault: Report, run: CheckedRun) -> bool:
        """Whether the new fault is another one, and not the old one again or the result of a wild loss."""
        assert run.fault is not None
        new, old = run.fault.birth, fault.birth
        if run.fault.cause != "divergence" and self._loss_complaint(run, fix):
            return False
        if (new.function, new.op) == (old.function, old.op) and any(new.expression == edit.new for edit in fix.edits):
            return False
        return new.expression != old.expression or (run.fault.step, run.fault.samples) != (fault.step, fault.samples)

    def _starts_alike(self, run: CheckedRun) -> bool:
        patched = {reading.step: reading.loss for reading in matching_readings(self._report, run)}
        pairs = ((r.loss, patched.get(r.step)) for r in self._report.history[:1] if r.step < self._report.step)
        return any(old is not None and new is not None and math.isclose(old, new, rel_tol=1e-3) for old, new in pairs)

    @functools.cached_property
    def _unpatched(self) -> CheckedRun:
        say("  to compare, the job runs once more without the patch")
        run = self._checker.run(self._unchanged, self._report.symptom.step + self._steps, 0)
        if run.fault is None:
            say_where_log_is(run.log, "  ")
        return run


def _same_places(first: Fix, second: Fix) -> bool:
    return [(edit.file, edit.line, edit.old) for edit in first.edits] == [(e.file, e.line, e.old) for e in second.edits]


def matching_readings(report: Report, run: CheckedRun) -> list[Reading]:
    """Those of the optimizer that the report's history is about."""
    steps = {reading.step for reading in report.history}
    return max(run.readings.values(), key=lambda readings: sum(r.step in steps for r in readings), default=[])
