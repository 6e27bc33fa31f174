"""`whynan fix`: choose a patch for an incident, check it if asked, print it, and write it if asked."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from whynan import config
from whynan.channel import rerun_file
from whynan.commands.fix.run import Checker
from whynan.commands.fix.search import Healed, Healer, candidates, matching_readings
from whynan.errors import UsageError
from whynan.incident import store
from whynan.launch import reruns
from whynan.launch.rehearsals import Rehearsal, say_where_log_is
from whynan.records import Report
from whynan.report import outline
from whynan.source.patch import Patch
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.numbers import number, plural
from whynan.support.secrets import masked

_ROWS = 8
SEEN_BY_A_RERUN = {"no tape", "lost device", "earlier step for rerun", "untaped", "lost weights"}


class Request(NamedTuple):
    """The command's options."""

    checks: bool
    applies: bool
    steps: int
    is_trusted: bool
    allows_unfenced: bool


def choose_patch(folder: Path, request: Request) -> Patch | None:
    """Says why on standard error. None if no patch is good enough for what was asked."""
    if request.steps < 1:
        raise UsageError("--steps must be 1 or more")
    report = store.read_report(folder)
    failed = reruns.job_of(folder, request.is_trusted) if request.checks else reruns.own_job_of(folder)
    # A stranger's incident names a folder of theirs, so its paths count from here.
    unchanged = Patch(Path.cwd(), request.is_trusted) if failed is None else Patch(Path(failed.job.folder), True)
    fixes, named = candidates(report), store.as_argument(folder)
    if failed is not None and request.checks and (fixes or _needs_rerun(report)):
        if fixes:
            unchanged.with_edits(fixes[0].edits)  # A refusal comes before any run.
        checker = Checker(failed, Rehearsal(failed.job, folder, request.allows_unfenced), report.rank)
        if _needs_rerun(report):
            report = _looked_at_closely(report, checker, unchanged)
        if fixes := candidates(report):
            return _checked(report, checker, unchanged, request.steps)
    best = next((fix for fix in fixes if fix.verified or fix.outcome == "not tried"), None)
    if best is None or (request.applies and not best.verified):
        verdict = "no fix is enough by itself" if best is None else "the best patch has not been tried"
        verdict = verdict if fixes else "there is no patch"
        _say_why_not(report, f"{verdict}{', so nothing was changed' if request.applies else ''}.", request, named)
        return None
    patch = unchanged.with_edits(best.edits)
    say(printable(masked(f"{outline.fix_title(best)}: {outline.fix_remark(best)}"), 600))
    tried = "it was seen to work on the failing step only" if best.verified else "it has not been tried"
    say(tried + ("." if request.applies else f". To try it on the whole run: whynan fix --check {named}"))
    return patch


def _needs_rerun(report: Report) -> bool:
    """Whether a rerun would see more, and the fixes so far can only cover up a value whose birth is unknown."""
    is_birth_unknown = report.cause in rerun_file.WITHOUT_BIRTH or not candidates(report)
    return is_birth_unknown and not SEEN_BY_A_RERUN.isdisjoint(report.unseen_kinds)


def _looked_at_closely(report: Report, checker: Checker, unchanged: Patch) -> Report:
    rehearsal, failed = checker.rehearsal, checker.failed
    rehearsal.announce(f"the birth was not seen, so {rehearsal.shown_command} first runs again as it is.")
    plan = failed.plan_in_full(report, failed.from_step)
    run = checker.run(unchanged, report.symptom.step + 1, config.load().fix_seconds, plan)
    if (found := run.fault) is None:
        say(f"  {printable(run.failure, 300) or 'the fault did not recur.'}")
        say_where_log_is(run.log, "  ")
        return report
    say(printable(f"  {outline.headline(found)}, at {found.birth.file}:{found.birth.line}", 300))
    return found if candidates(found) or not candidates(report) else report


def _checked(report: Report, checker: Checker, unchanged: Patch, steps: int) -> Patch | None:
    extent = f"{plural(steps, 'step')} past the failure" if report.history else "to its end"
    checker.rehearsal.announce(f"running {checker.rehearsal.shown_command} again with each patch, {extent}.")
    healer = Healer(report, checker, unchanged, steps, config.load().fix_seconds)
    healed = healer.heal()
    if healer.is_undecided:
        say(
            "the job fails like that without the patch too, so no patch can be judged, and nothing was changed. "
            "If a shell script makes that write, start the Python command in it with whynan, and check that run."
        )
        return None
    if healed is None:
        say(f"no patch healed the run, so nothing was changed. {_other_ways(report)}")
        return None
    ending = "was stopped after" if healed.run.was_stopped else "ran to its end, in"
    length = f"{ending} {plural(healed.run.steps, 'step')}," if healed.run.steps else "ran to its end"
    say(f"  yes: the job {length} with no fault.")
    say_where_log_is(healed.run.log, "  ")
    for line in _loss_table(report, healed):
        print(line, file=sys.stderr)
    if len(healed.fixes) > 1:
        say(f"the patch holds {printable('; '.join(map(outline.fix_title, healed.fixes)), 1000)}")
    return healed.patch


def _loss_table(report: Report, healed: Healed) -> Iterator[str]:
    before = {reading.step: reading.loss for reading in report.history if reading.loss is not None}
    after = {r.step: r.loss for r in matching_readings(report, healed.run) if r.loss is not None}
    known = sorted(step for step in before.keys() | after.keys() if step >= min(before, default=0))
    if not after:
        return
    failing = max(before, default=0)
    nearby = [step for step in known if step <= failing][-2:] + [step for step in known if step > failing][:1]
    yield f"\n  {'step':>7}  {'loss without':>14}  {'loss with':>14}"
    for step in sorted({*known[:: math.ceil(len(known) / (_ROWS - 3))], *nearby, known[-1]}):
        old, new = (number(losses[step]) if step in losses else "" for losses in (before, after))
        yield f"  {step:>7}  {old:>14}  {new:>14}{'  the fault showed' if step == report.symptom.step else ''}"
    yield ""


def _say_why_not(report: Report, verdict: str, request: Request, named: str) -> None:
    say(verdict)
    for fix in report.fixes:
        remark = outline.fix_remark(fix)
        line = f"{outline.fix_label(fix):11}{outline.fix_title(fix)}{f' ({remark})' if remark else ''}"
        print(f"  {printable(line, 300)}", file=sys.stderr)
    if candidates(report):
        say(f"to try the patches on the whole run: whynan fix --check --apply {named}")
    elif _needs_rerun(report) and not request.checks:
        say(f"the birth was not seen. To run the job again, find it and try its fixes: whynan fix --check {named}")
    elif not report.fixes:
        say(f"the report holds no fix. If none was looked for, `whynan rerun {named}` does that. {_other_ways(report)}")
    elif any(fix.verified and fix.diff is None for fix in report.fixes):
        say(f"this incident holds no edits. `whynan rerun {named}` makes a new one, with its fixes tried.")
    else:
        say(_other_ways(report))


def _other_ways(report: Report) -> str:
    skip = "To train on without the bad steps, and get a list of their items: --on-fault skip. "
    has_loader = report.batch is not None and report.batch.loader is not None and report.cause == "empty-reduction"
    has_items = has_loader or any(sample.dataset_index is not None for sample in report.samples)
    can_skip = report.stage == "training" and has_items and report.cause != "ragged-batch"
    return f"{skip if can_skip else ''}Usual cures: whynan explain {printable(report.cause)}"
