"""Which fix a report puts forward, and the one thing to do next. The screen and the page both end on these."""

from __future__ import annotations

from typing import NamedTuple

from whynan.records import Fix, Report
from whynan.report import outline

_NEEDS_RERUN = ("no tape", "lost device", "earlier step for rerun", "untaped", "lost weights")


class NextStep(NamedTuple):
    """A command to paste, or else advice in words. Both are empty if there is nothing to say."""

    command: str = ""
    advice: str = ""


def leading_patches(report: Report) -> list[Fix]:
    """Best first. None if advice leads the list: that is about the origin, which a patch would only hide."""
    useful = _useful_fixes(report)
    return [fix for fix in useful if fix.is_patch] if useful and useful[0].is_patch else []


def next_step(report: Report, incident: str | None) -> NextStep:
    """Without an incident to name, no command on one is offered: it would act on some other incident."""
    outcomes = {fix.outcome for fix in report.fixes if fix.is_patch and not fix.is_harmful}
    needs_rerun = not set(report.unseen_kinds).isdisjoint(_NEEDS_RERUN) and (not outcomes or not report.birth.op)
    best = next(iter(_useful_fixes(report)), None)
    if incident is not None and needs_rerun:
        return NextStep(f"whynan rerun {incident}")
    if best is not None and not best.is_patch:
        remark = outline.fix_remark(best, is_brief=True) if outline.fix_label(best) == "not tried" else best.remark
        return NextStep(advice=outline.fix_title(best) + (f" ({remark})" if remark else ""))
    if incident is not None and outcomes:
        return NextStep(f"whynan fix --check {'' if outcomes == {'no help'} else '--apply '}{incident}")
    if outline.can_be_scanned_for(report):
        return NextStep(advice="run `whynan scan` with your script and its arguments, to find other items like this")
    cause = outline.root_cause(report)
    return NextStep() if cause == "unknown" else NextStep(f"whynan explain {cause}")


def _useful_fixes(report: Report) -> list[Fix]:
    return [fix for fix in outline.ranked(report.fixes) if _is_worth_showing(fix)]


def _is_worth_showing(fix: Fix) -> bool:
    """An experiment that is no patch leaves the reader nothing to do, unless it lists the items to remove."""
    is_bare_experiment = outline.fix_label(fix) == "experiment" and not fix.items
    return not (fix.is_harmful or fix.outcome == "no help" or is_bare_experiment)
