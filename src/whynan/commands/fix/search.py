"""Look for a patch that heals the whole run: try each candidate, and add the fix of any fault that shows behind it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from whynan.commands.fix.judging import Baseline
from whynan.commands.fix.run import CheckedRun, Checker
from whynan.launch.rehearsals import say_where_log_is
from whynan.records import Fix, Reading, Report
from whynan.report import outline
from whynan.source.patch import Patch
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


class Healer:
    """A search with a limit on the number of runs. It says what it tries as it goes."""

    def __init__(self, checker: Checker, baseline: Baseline, unchanged: Patch, steps: int, fix_seconds: float) -> None:
        self._checker, self._baseline, self._unchanged = checker, baseline, unchanged
        self._steps, self._fix_seconds = steps, fix_seconds
        self._runs = 0
        # What the job dies of with or without a patch.
        self.own_failure = ""

    def heal(self, report: Report, fixes: list[Fix]) -> Healed | None:
        return next(self._healed(self._unchanged, (), report, fixes, self._baseline.failing_step), None)

    def _healed(
        self, base: Patch, earlier: tuple[Fix, ...], fault: Report, ranked: list[Fix], failing_step: int
    ) -> Iterator[Healed]:
        for position, fix in enumerate(ranked):
            if self._runs >= _MOST_RUNS or self.own_failure:
                return
            patch, fixes = base.with_fix(fix), (*earlier, fix)
            say(f"{'adding' if earlier else 'trying'} {printable(outline.fix_title(fix))}")
            if patch.command_for(self._checker.failed.job.command) is None:
                say("  no: that flag is not in the command that whynan was given, so it cannot be changed from here")
                continue
            if fix.verified:
                say(f"  on the failing step: {printable(outline.fix_remark(fix), 600)}")
            self._runs += 1
            run = self._checker.run(patch, failing_step + self._steps, self._fix_seconds)
            complaint = self._complaint(run, fixes, failing_step)
            if not complaint:
                yield Healed(patch, fixes, run)
                return
            say(f"  no: {printable(complaint, 300)}")
            say_where_log_is(run.log, "  ")
            if run.fault is None and run.failure and run.fails_like(self._unpatched_past_the_fault):
                self.own_failure = run.failure
            # The next candidate may be a stronger dose of this one, as a still lower rate is.
            has_successor = any(_same_places(fix, later) for later in ranked[position + 1 :])
            if run.fault is None or len(fixes) >= _MOST_FIXES or (has_successor and not fix.verified):
                continue
            if self._is_progress(fixes, fault, run):
                further = outline.candidates(run.fault)[:_FURTHER_CANDIDATES]
                yield from self._healed(patch, fixes, run.fault, further, max(failing_step, run.fault.symptom.step))

    def _complaint(self, run: CheckedRun, fixes: tuple[Fix, ...], failing_step: int) -> str:
        if run.unused and not run.failure:
            return f"the job never read the patched {run.unused[0].name}"
        if run.fault is not None:
            birth = run.fault.birth
            return f"{outline.headline(run.fault)}{f', in `{birth.expression}`' if birth.expression else ''}"
        if run.failure:
            return run.failure
        if not run.was_watched:
            return "no process of the job was watched"
        if run.steps < failing_step:
            steps = plural(outline.iteration_at(self._baseline.fault, run.steps), "step")
            return f"the job ended after {steps}, before the step that failed"
        return self._baseline.complaint(run, fixes)

    def _is_progress(self, fixes: tuple[Fix, ...], fault: Report, run: CheckedRun) -> bool:
        """Whether the new fault is another one, and not the old one again or the result of a wild loss."""
        assert run.fault is not None
        new, old = run.fault.birth, fault.birth
        if fixes[-1].reach == "training" and run.fault.onset is not None:
            return False  # It still diverges, and a pile of such changes would only hide why.
        if run.fault.cause != "divergence" and self._baseline.complaint(run, fixes):
            return False
        is_in_the_edit = any(new.expression == edit.new for edit in fixes[-1].edits)
        if (new.function, new.op) == (old.function, old.op) and is_in_the_edit:
            return False
        return new.expression != old.expression or (run.fault.step, run.fault.samples) != (fault.step, fault.samples)

    @functools.cached_property
    def _unpatched_past_the_fault(self) -> CheckedRun:
        say("  to see whether the patch caused that, the job runs without it, and on through the fault")
        return self._checker.run(self._unchanged, self._baseline.failing_step + self._steps, 0, on_fault="continue")


def _same_places(first: Fix, second: Fix) -> bool:
    def places(fix: Fix) -> list[object]:
        return [*((edit.file, edit.line, edit.old) for edit in fix.edits), *(edit.old for edit in fix.arguments)]

    return places(first) == places(second)


def matching_readings(report: Report, run: CheckedRun) -> list[Reading]:
    """Those of the optimizer that the report's history is about."""
    steps = {reading.step for reading in report.history}
    return max(run.readings.values(), key=lambda readings: sum(r.step in steps for r in readings), default=[])
