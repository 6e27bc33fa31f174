"""Judge a patched run by the unpatched one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from whynan.commands.fix.run import CheckedRun
from whynan.records import Fix, Reading, Report
from whynan.report import outline
from whynan.support import loss_range
from whynan.support.loss_range import ROUNDING, ROUNDING_IN_HALF, Usual

# For a fix that computes the same function more exactly, and so changes a loss that was poorly rounded.
_MORE_EXACT = 0.05
# Training amplifies rounding, but gradually. A difference may be this many times the largest before it.
_DRIFT = 30.0
_RECENT_STEPS = 50
_STEPS_PAST_A_DEPARTURE = 20
_REACHES = ("nothing", "rounding", "training")


class _Difference(NamedTuple):
    """One step in two runs, and how far its losses lie apart for their size."""

    old: Reading
    new: Reading
    share: float


class Baseline:
    """The job without a patch, as far as its fault."""

    def __init__(self, report: Report, run: CheckedRun, run_again: Callable[[int], CheckedRun]) -> None:
        """`run_again` runs the job without a patch once more, up to a step."""
        assert run.fault is not None
        self.fault = run.fault
        self.run, self.failing_step = run, run.fault.symptom.step
        self._has_diverged = report.onset is not None or report.cause == "divergence"
        self._rounding = ROUNDING_IN_HALF if report.birth.dtype in ("float16", "bfloat16") else ROUNDING
        # By the number of their optimizer, in the order in which those first stepped.
        self._healthy = [
            [reading for reading in readings if reading.step < run.fault.step] for readings in run.readings.values()
        ]
        # After a jump, the job's first steps say nothing of what is usual at its fault.
        self._before_jump = [each for each in report.history if each.step < report.step] if run.has_jumped else []
        # For each optimizer, by step: the readings of a second run without a patch. At first that is the failed run.
        self._twins = [{reading.step: reading for reading in report.history} for _ in self._healthy]
        self._run_again = run_again
        # If it goes another way each time, two runs cannot be compared step by step.
        self.is_repeatable = True

    @property
    def healthy_steps(self) -> int:
        return max((sum(reading.loss is not None for reading in each) for each in self._healthy), default=0)

    def complaint(self, run: CheckedRun, fixes: tuple[Fix, ...]) -> str:
        reach = reach_of(fixes)
        for at, patched in enumerate(run.readings.values()):
            healthy = self._healthy[at] if at < len(self._healthy) else []
            recent = self._before_jump if len(self._healthy) == 1 and self._before_jump else healthy
            if reach == "training":
                judged = patched[len(healthy) :] if self._before_jump else patched
                complaint = loss_range.complaint(judged, _allowing(Usual.of(r.loss for r in recent), fixes[0]))
                complaint = complaint or (loss_range.relapse(patched) if self._has_diverged else "")
            else:
                usual = _allowing(Usual.of(r.loss for r in recent[-_RECENT_STEPS:]), fixes[0])
                complaint = self._change_to_healthy_steps(at, healthy, patched, reach) or loss_range.complaint(
                    patched[len(healthy) :], usual
                )
            if complaint:
                return complaint
        return ""

    def _change_to_healthy_steps(self, at: int, healthy: list[Reading], patched: list[Reading], reach: str) -> str:
        """The patch is blamed only for a change that two runs without it cannot account for."""
        departure = _departure(healthy, patched, _MORE_EXACT if reach == "rounding" else self._rounding)
        if departure is None or not self.is_repeatable:
            return ""
        # To differ from the failed run proves nothing: this one may have resumed from a checkpoint of that one's.
        if self._may_be_chance(at, departure):
            again = list(self._run_again(departure.old.step + _STEPS_PAST_A_DEPARTURE).readings.values())
            self._twins[at] = {reading.step: reading for reading in (again[at] if at < len(again) else [])}
            if self._may_be_chance(at, departure):
                self.is_repeatable = False
                return ""
        old, new, _ = departure
        step = outline.iteration_at(self.fault, old.step)
        return f"it changes a healthy step: the loss of step {step} goes from {old.loss:.6g} to {new.loss:.6g}"

    def _may_be_chance(self, at: int, departure: _Difference) -> bool:
        """Unless the runs without a patch agree up to rounding, or at least far more closely than that."""
        own = [reading for reading in self._healthy[at] if reading.step in self._twins[at]]
        twin = [self._twins[at][reading.step] for reading in own]
        if not own:
            return True
        is_noisy = _departure(own, twin, self._rounding) is not None
        return is_noisy and any(not _DRIFT * each.share < departure.share for each in _differences(own, twin))


def _departure(healthy: list[Reading], others: list[Reading], rounding: float) -> _Difference | None:
    largest = 0.0
    for difference in _differences(healthy, others):
        if not difference.share <= max(rounding, _DRIFT * largest):
            return difference
        largest = max(largest, difference.share)
    return None


def _differences(healthy: list[Reading], others: list[Reading]) -> Iterator[_Difference]:
    sizes = [abs(reading.loss) for reading in healthy if reading.loss is not None and math.isfinite(reading.loss)]
    typical = statistics.median(sizes or [0.0])
    for old, new in zip(healthy, others, strict=False):
        if old.loss is not None and new.loss is not None and math.isfinite(old.loss) and old.loss != new.loss:
            yield _Difference(old, new, abs(new.loss - old.loss) / (max(abs(old.loss), typical) or abs(new.loss)))


def reach_of(fixes: tuple[Fix, ...]) -> str:
    return max((fix.reach or "training" for fix in fixes), key=lambda reach: (*_REACHES, reach).index(reach))


def _allowing(usual: Usual | None, fix: Fix) -> Usual | None:
    """The failing batch may be a hard one, whose loss is no fault of a cure."""
    if usual is None or fix.effect in ("guards", "hides") or fix.loss is None:
        return usual
    return usual._replace(largest=max(usual.largest, abs(fix.loss)))
